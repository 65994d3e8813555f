"""Cythonize and compile every `.pyx` of the package, or take the result from the cache."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension
from setuptools.command.build_ext import build_ext

from codegen import cache, headers, render
from codegen.options import ROOT, BuildError, Options

SHARED = "cuda_monitor._cython_shared"
"""Cython's memoryview code, compiled once instead of into each module that uses it."""

_PACKAGE = Path("cuda_monitor")
_TOOL_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS")


def modules() -> list[str]:
    """The name of each `.pyx`, generated ones included."""
    generated = (_PACKAGE / path for path in render.outputs() if path.suffix == ".pyx")
    written = (path.relative_to(ROOT) for path in (ROOT / _PACKAGE).rglob("*.pyx"))
    return sorted({".".join(path.with_suffix("").parts) for path in (*generated, *written)})


def extensions() -> list[Extension]:
    """All that is compiled. `BuildExtensions` fills in the sources."""
    return [Extension(name, []) for name in (SHARED, *modules())]


def cython_flags(options: Options) -> list[str]:
    """Cython's command-line options. A debug build keeps the index checks."""
    directives = {
        "boundscheck": options.debug,
        "initializedcheck": options.debug,
        "wraparound": False,
        "cdivision": True,
        "autotestdict": False,
        "auto_pickle": False,
        "linetrace": options.coverage,
    }
    return [
        "-3",
        f"--shared={SHARED}",
        *(f"-X{name}={value}" for name, value in directives.items()),
    ]


def compiler_flags(options: Options) -> tuple[list[str], list[str]]:
    """The flags for compiling, and those for linking."""
    compiling = ["-O0", "-g", "-UNDEBUG"] if options.debug else ["-O2", "-g0", "-fno-plt"]
    linking = ["-pthread"]
    if options.sanitize:
        linking.append(f"-fsanitize={options.sanitize}")
        compiling = ["-O0", "-g1", "-fno-omit-frame-pointer", "-fno-sanitize-recover=all"]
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

    def build_extension(self, extension: Extension) -> None:
        source = Path(*extension.name.split(".")).with_suffix(".pyx")
        target = Path(self.get_ext_fullpath(extension.name))
        digest = self._digest(
            source,
            sysconfig.get_config_var("EXT_SUFFIX"),
            compiler_flags(self.options),
            [os.environ.get(name) for name in _TOOL_VARIABLES],
        )
        cached = cache.FOLDER / f"{extension.name}-{digest}.so"
        # Coverage reads the C files too, which only a full build puts in place.
        if cached.is_file() and not self.options.coverage:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(cached, target)
            target.chmod(0o755)
            return
        compiling, linking = compiler_flags(self.options)
        extension.sources = [self._cythonize(extension, source)]
        extension.include_dirs = [*self.headers.include_dirs, ".", *extension.include_dirs]
        extension.extra_compile_args = [*compiling, *extension.extra_compile_args]
        extension.extra_link_args = [*linking, *extension.extra_link_args]
        extension.libraries = [*extension.libraries, "dl"]
        super().build_extension(extension)
        cache.store(cached, target.read_bytes())

    def _cythonize(self, extension: Extension, source: Path) -> str:
        """Apply the source's `# distutils:` lines, and return the C or C++ made from it."""
        from Cython.Build.Dependencies import DistutilsInfo

        if extension.name == SHARED:
            output = str(source.with_suffix(".c"))
            arguments = [f"--generate-shared={output}"]
        else:
            DistutilsInfo(source.read_text()).apply(extension)
            is_cpp = extension.language == "c++"
            output = str(source.with_suffix(".cpp" if is_cpp else ".c"))
            language = ["--cplus"] if is_cpp else []
            arguments = [*cython_flags(self.options), *language, "-I.", str(source)]
            arguments += ["-o", output]
        # Cython's output is the same for every Python and compiler, and under the sanitizers.
        cached = cache.FOLDER / f"{extension.name}-{self._digest(source)}{Path(output).suffix}"
        if cached.is_file():
            shutil.copyfile(cached, output)
            return output
        # In a process of its own, because Cython's compiler is not thread-safe.
        if subprocess.call([sys.executable, "-m", "cython", *arguments]):
            raise BuildError(f"Cython could not compile {source}: see its message above.")
        cache.store(cached, Path(output).read_bytes())
        return output

    def _digest(self, source: Path, *more_settings: object) -> str:
        from Cython import __version__ as cython_version

        return cache.digest(
            [Path(__file__), *_inputs(source, self.headers)],
            cython_version,
            cython_flags(self.options),
            *more_settings,
        )


def _inputs(source: Path, found: headers.Headers) -> list[Path]:
    """The files that an extension may be made from."""
    if not source.is_file():
        return []  # The shared module comes from Cython alone.
    shared = sorted(path for kind in ("*.pxd", "*.h") for path in _PACKAGE.rglob(kind))
    # A file cannot cimport or include another without naming it.
    used, words = [source], {source.stem}
    for path in used:
        words |= set(re.findall(r"\w+", path.read_text()))
        used += [other for other in shared if other.stem in words and other not in used]
    return [*used, *(found.cupti / name for name in headers.CUPTI_FILES)]
