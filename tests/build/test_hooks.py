"""The backend's hooks, each in a process of its own on a copy of the project."""

import email
import os
import re
import subprocess
import sys
import tarfile
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from codegen import cache, extensions, headers, render
from codegen.options import ROOT
from tests.build import fakes


def hook(project, call, *, fails=False, **variables):
    """Call a hook. Returns what it printed, the last line being its result."""
    result = subprocess.run(
        [sys.executable, "-c", f"import build_hooks; print(build_hooks.{call})"],
        cwd=project,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert bool(result.returncode) == fails, result.stdout
    return result.stdout


def product(project, output):
    return project / "out" / output.splitlines()[-1]


@pytest.fixture(scope="module")
def built_checkout(tmp_path_factory):
    """The real project, with all that an in-place build leaves in it."""
    project = fakes.project(tmp_path_factory.mktemp("checkout"), "cuda_monitor", "templates")
    (project / "out").mkdir()
    return project


NO_CUDA = {"CUDA_MONITOR_CUPTI_INCLUDE": "nowhere"}


def test_metadata_needs_no_cuda_and_bounds_nothing_that_frameworks_pin(built_checkout):
    output = hook(built_checkout, "prepare_metadata_for_build_wheel('out')", **NO_CUDA)
    metadata = email.message_from_bytes((product(built_checkout, output) / "METADATA").read_bytes())
    required = [Requirement(line) for line in metadata.get_all("Requires-Dist")]
    nvidia = [each for each in required if each.name.startswith(("nvidia-", "cuda-"))]
    assert "nvidia-cuda-cupti" in {each.name for each in nvidia}
    assert not [each for each in nvidia if each.specifier]


def test_the_sdist_needs_no_cuda_and_holds_every_source_and_nothing_generated(built_checkout):
    output = hook(built_checkout, "build_sdist('out')", **NO_CUDA)
    with tarfile.open(product(built_checkout, output)) as archive:
        packed = {Path(*Path(each.name).parts[1:]) for each in archive if each.isfile()}

    generated = {"cuda_monitor" / path for path in render.outputs()}
    present = {
        path.relative_to(built_checkout)
        for folder in ("cuda_monitor", "codegen", "templates")
        for path in (built_checkout / folder).rglob("*.*")
    }
    made = generated | {path for path in present if path.suffix in (".so", ".c", ".cpp", ".pyc")}
    assert generated <= present
    assert not packed & made
    assert present - made | {Path("build_hooks.py"), Path("setup.py")} <= packed


def test_the_header_wheels_are_required_only_without_a_toolkit(built_checkout, tmp_path):
    call, toolkit = "get_requires_for_build_editable()", {"CUDA_PATH": str(tmp_path)}
    fakes.cuda(fakes.cupti(tmp_path / "include", 130001))
    assert hook(built_checkout, call, **toolkit).endswith(f"{headers.WHEELS}\n")
    fakes.cupti(tmp_path / "include", 130300)
    assert hook(built_checkout, call, **toolkit).endswith("[]\n")


def test_a_wheel_without_headers_fails_with_no_traceback(built_checkout):
    output = hook(built_checkout, "build_wheel('out', {'cupti-include': 'nowhere'})", fails=True)
    assert output.startswith("error: cuda_monitor: the build needs the headers of CUPTI 13.3")
    assert "Traceback" not in output


@pytest.mark.usefixtures("model")
def test_a_wheel_and_its_rebuilds(found, tmp_path):
    """On a package with one small extension, and the real package's data."""
    project = fakes.project(tmp_path, "cuda_monitor", "templates")
    for path in (*project.rglob("*.pyx*"), *project.rglob("*.so")):
        path.unlink()
    (project / "build/cache").mkdir(parents=True)
    for path in (*cache.FOLDER.glob("headers-*"), *cache.FOLDER.glob(f"{extensions.SHARED}-*")):
        (project / "build/cache" / path.name).symlink_to(path)
    folders = {"cupti-include": str(found.cupti), "cuda-include": ":".join(found.include_dirs)}

    def build(answer):
        """The output, the extensions that were compiled, and the wheel's files."""
        fakes.write(project / "cuda_monitor/small.pyx", f"ANSWER = {answer}\n")
        output = hook(project, f"build_wheel('out', {folders})")
        with zipfile.ZipFile(product(project, output)) as wheel:
            files = {Path(name): wheel.read(name) for name in wheel.namelist()}
        return output, re.findall(r"building '(\S+)' extension", output), files

    output, compiled, files = build(1)
    assert f"headers from the cupti-include setting: {found.cupti}" in output
    assert "cuda_monitor.small" in compiled
    left_out = ("", ".c", ".cpp", ".h", ".pxd", ".pyc", ".pyx", ".so")
    package = [p for p in (ROOT / "cuda_monitor").rglob("*") if p.suffix not in left_out]
    shipped = {p for p in files if p.parts[0] == "cuda_monitor" and p.suffix != ".so"}
    assert shipped == {path.relative_to(ROOT) for path in package}

    [small] = [path for path in files if path.name.startswith("small.")]
    _, compiled, changed = build(2)
    assert (compiled, changed[small] == files[small]) == (["cuda_monitor.small"], False)
    _, compiled, restored = build(1)
    assert (compiled, restored[small] == files[small]) == ([], True)


def test_no_extension_is_linked_to_cuda():
    paths = [find_spec(name).origin for name in extensions.modules()]
    dynamic = subprocess.check_output(["readelf", "-W", "-d", "--dyn-syms", *paths], text=True)
    needed = re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic)
    assert "libc.so.6" in needed
    assert not [name for name in needed if name.startswith("libcu")]
    assert not re.findall(r" UND (cu(?:pti|da)?[A-Z]\w+)", dynamic)
