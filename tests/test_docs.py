"""The README and the pages under docs/ work as they are written.

A page's `python` blocks run in order in one process, in a folder that holds `trace.json.gz`. The
line `<!-- needs: gpu -->` before a block leaves it to machines with a GPU and PyTorch. Such `sh`
blocks run in order too, beside the programs of examples/.
"""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from tests.gpu.counters_lock import counters_lock

ROOT = Path(__file__).parents[1]
FENCE = re.compile(
    r"^(?P<gpu><!-- needs: gpu -->\n)?(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
COMMAND = re.compile(r"^(?:\$ |.*&& )?cuda-monitor ((?:report|export|diff|demo)\b.*)", re.MULTILINE)
ENVIRONMENT = {
    "MPLBACKEND": "agg",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
}


@dataclass(frozen=True)
class Block:
    language: str
    line: int
    code: str
    needs_gpu: bool


def blocks(page, *languages):
    text = (ROOT / page).read_text()
    return [
        Block(
            match["language"],
            text.count("\n", 0, match.start("code")),
            re.sub(f"(?m)^{match['indent']}", "", match["code"]),
            bool(match["gpu"]),
        )
        for match in FENCE.finditer(text)
        if match["language"] in languages
    ]


def commands(page):
    """The arguments of each example of a command that needs no program to record."""
    examples = "".join(block.code for block in blocks(page, "sh", "console") if not block.needs_gpu)
    return [shlex.split(line, comments=True) for line in COMMAND.findall(examples)]


PAGES = [
    "README.md",
    "CHANGELOG.md",
    *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md")),
]
PLAIN_PAGES = [page for page in PAGES if not all(b.needs_gpu for b in blocks(page, "python"))]
GPU_PAGES = [page for page in PAGES if any(b.needs_gpu for b in blocks(page, "python"))]


def example_trace(folder):
    import cuda_monitor as cm

    trace = cm.load(ROOT / "examples/gpt2.zip")
    trace.export(folder / "trace.json.gz")
    return trace


def write_script(folder, chosen):
    """The blocks as a program whose line numbers are the page's."""
    source = ""
    for block in chosen:
        source += "\n" * (block.line - source.count("\n")) + block.code
    (folder / "page.py").write_text(source)
    return folder / "page.py"


def run_python(folder, *arguments):
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | ENVIRONMENT,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, f"{arguments}\n{result.stdout}{result.stderr}"


def test_the_examples_are_found():
    assert "docs/analysis.md" in set(PLAIN_PAGES) & set(GPU_PAGES)
    assert {command[0] for command in commands("docs/cli.md")} >= {"report", "export", "diff"}
    for page in PAGES:
        assert len(blocks(page, "python")) == (ROOT / page).read_text().count("```python"), page


@pytest.mark.parametrize("page", PLAIN_PAGES)
def test_python_examples(page, tmp_path):
    example_trace(tmp_path)
    chosen = [block for block in blocks(page, "python") if not block.needs_gpu]
    run_python(tmp_path, write_script(tmp_path, chosen))


@pytest.mark.gpu(once=True)
@pytest.mark.parametrize("page", GPU_PAGES)
def test_python_examples_on_a_gpu(page, tmp_path):
    chosen = blocks(page, "python")
    while not chosen[-1].needs_gpu:
        chosen.pop()
    if any("import torch" in block.code for block in chosen):
        pytest.importorskip("torch")
    example_trace(tmp_path)
    os.chdir(tmp_path)
    os.environ.update(ENVIRONMENT)
    sys.path.append(str(ROOT / "examples"))
    uses_counters = any(re.search('metrics=|"counters"', block.code) for block in chosen)
    with counters_lock() if uses_counters else nullcontext():
        runpy.run_path(str(write_script(tmp_path, chosen)), run_name="__main__")


@pytest.mark.gpu(once=True, timeout=180)
@pytest.mark.parametrize("page", [p for p in PAGES if any(b.needs_gpu for b in blocks(p, "sh"))])
def test_command_examples_on_a_gpu(page, tmp_path):
    pytest.importorskip("torch")
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    program = tmp_path / "cuda-monitor"
    program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m cuda_monitor "$@"')
    program.chmod(0o755)
    script = "".join(block.code for block in blocks(page, "sh") if block.needs_gpu)
    script = re.sub(r"(?m)^(.*)# exits with (\d)$", r"test $(\1 >&2; echo $?) = \2", script)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | ENVIRONMENT | {"PATH": path}
    subprocess.run(["bash", "-exc", script], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_command_examples(page, tmp_path):
    from cuda_monitor import formats

    trace = example_trace(tmp_path)
    trace.save(tmp_path / "baseline")
    trace.save(tmp_path / "candidate")
    (tmp_path / "job").mkdir()
    for rank in range(4):
        tables = replace(trace._tables, info=replace(trace.info, rank=rank))
        formats.save(tables, tmp_path / f"job/rank{rank}")
    for arguments in commands(page):
        run_python(tmp_path, "-m", "cuda_monitor", *arguments)


def prose(path):
    return FENCE.sub("", path.read_text())


def anchors(path):
    """The headings' ids, as GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links(page):
    def works(link):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(ROOT / page)))
    assert [link for link in dict.fromkeys(links) if not works(link)] == []
