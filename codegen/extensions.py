"""Cythonize and compile every `.pyx` of the package.

Results are cached by content. File times are no guide, since pip's isolated environment has
fresh copies of Cython and the headers in every build.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension
from setuptools.command.build_ext import build_ext

from codegen import headers, parse, render
from codegen.options import ROOT, BuildError, Options

_PACKAGE = Path("cuda_monitor")


def extensions() -> list[Extension]:
    """One extension for each `.pyx`, generated ones included."""
    generated = (
        _PACKAGE / path.relative_to(ROOT / "templates").with_suffix("")
        for path in (ROOT / "templates").rglob("*.pyx.in")
    )
    written = (path.relative_to(ROOT) for path in (ROOT / _PACKAGE).rglob("*.pyx"))
    return [
        Extension(".".join(path.with_suffix("").parts), [str(path)])
        for path in sorted({*generated, *written})
    ]


def cython_flags(options: Options) -> list[str]:
    """Cython's command-line options. A debug build keeps the index checks."""
    directives = {
        "boundscheck": options.debug,
        "initializedcheck": options.debug,
        "wraparound": False,
        "cdivision": True,
        "autotestdict": False,
        "linetrace": options.coverage,
    }
    return ["-3", *(f"-X{name}={value}" for name, value in directives.items())]


def compiler_flags(options: Options) -> tuple[list[str], list[str]]:
    """The flags for compiling, and those for linking."""
    compiling = ["-O0", "-g", "-UNDEBUG"] if options.debug else ["-O2", "-g0"]
    linking = ["-pthread"]
    if options.sanitize:
        linking.append(f"-fsanitize={options.sanitize}")
        compiling = ["-O1", "-g1", "-fno-omit-frame-pointer", "-fno-sanitize-recover=all"]
    if options.coverage:
        # Not CYTHON_TRACE_NOGIL: tracing would take the GIL on CUPTI's threads.
        compiling += ["-DCYTHON_TRACE=1", "-DCYTHON_USE_SYS_MONITORING=0"]
    return [*compiling, "-Wno-sign-compare", *linking], linking


class BuildExtensions(build_ext):  # type: ignore[misc]
    """setuptools' `build_ext`, with the generated sources and the cache."""

    def run(self) -> None:
        self.options = Options.from_environment()
        self.headers = headers.find(self.options)
        render.generate(self.headers, self.options)
        self.parallel = self.options.jobs
        self.force = True
        super().run()

    def get_source_files(self) -> list[str]:
        return []  # MANIFEST.in lists the sources; the generated ones do not belong in an sdist.

    def build_extension(self, extension: Extension) -> None:
        source = Path(extension.sources[0]).with_suffix(".pyx")
        target = Path(self.get_ext_fullpath(extension.name))
        cached = ROOT / "build/cache" / f"{extension.name}-{self._digest(source)}.so"
        if cached.is_file() and not self.options.coverage:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(cached, target)
            return
        self._cythonize(extension, source)
        super().build_extension(extension)
        shutil.copy(target, cached.with_suffix(".partial"))
        cached.with_suffix(".partial").replace(cached)

    def _cythonize(self, extension: Extension, source: Path) -> None:
        from Cython.Build.Dependencies import DistutilsInfo

        DistutilsInfo(source.read_text()).apply(extension)
        is_cpp = extension.language == "c++"
        output = source.with_suffix(".cpp" if is_cpp else ".c")
        # In a process of its own, because Cython's compiler is not thread-safe.
        command = [sys.executable, "-m", "cython", *cython_flags(self.options), "-I."]
        if subprocess.call([*command, *["--cplus"] * is_cpp, str(source), "-o", str(output)]):
            raise BuildError(f"Cython could not compile {source}: see its message above.")
        compiling, linking = compiler_flags(self.options)
        extension.sources = [str(output)]
        extension.include_dirs = [*self.headers.include_dirs, ".", *extension.include_dirs]
        extension.extra_compile_args = [*compiling, *extension.extra_compile_args]
        extension.extra_link_args = [*linking, *extension.extra_link_args]
        extension.libraries = [*extension.libraries, "dl"]

    def _digest(self, source: Path) -> str:
        from Cython import __version__ as cython_version

        settings = [
            cython_version,
            sysconfig.get_config_var("EXT_SUFFIX"),
            parse.digest(self.headers.cupti),
            cython_flags(self.options),
            compiler_flags(self.options),
            [os.environ.get(name) for name in ("CC", "CXX", "CFLAGS", "CPPFLAGS", "LDFLAGS")],
        ]
        shared = sorted(path for kind in ("*.pxd", "*.h") for path in _PACKAGE.rglob(kind))
        contents = [path.read_bytes() for path in (Path(__file__), source, *shared)]
        return hashlib.sha256(repr(settings).encode() + b"".join(contents)).hexdigest()[:16]
