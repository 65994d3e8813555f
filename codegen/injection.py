"""Compile the library that the driver loads under `cuda-monitor run`. It is plain C."""

from __future__ import annotations

import os
from pathlib import Path

from setuptools import Extension

from codegen.extensions import BuildExtensions, compiler_flags

_FOLDER = Path("cuda_monitor/_native/injection")
_NAME = "libinjection"
_SONAME = "libcuda_monitor_injection.so"
"""`recording/session/inherited.py` finds it by this name."""


def library() -> Extension:
    """setuptools builds, installs and packs it as it does an extension."""
    return Extension(".".join([*_FOLDER.parts, _NAME]), sorted(map(str, _FOLDER.glob("*.c"))))


class BuildWithInjection(BuildExtensions):
    """Builds the extensions and the library."""

    def get_ext_filename(self, fullname: str) -> str:
        """The library belongs to no version of Python, so its name has no such tag."""
        if fullname.endswith(_NAME):
            return os.path.join(*fullname.split(".")) + ".so"
        return str(super().get_ext_filename(fullname))

    def build_extension(self, extension: Extension) -> None:
        if not extension.name.endswith(_NAME):
            super().build_extension(extension)
            return
        compiling, linking = compiler_flags(self.options)
        extension.include_dirs = self.headers.include_dirs
        extension.extra_compile_args = [*compiling, "-fvisibility=hidden", "-fplt"]
        # Its thread and its handlers outlive any `dlclose`. And its own calls to `_exit` and `exec`
        # must be bound before it has redirected those. With `-fplt` they are bound to the functions
        # themselves, and never to a program's stub for them, which would lead back here.
        extension.extra_link_args = [*linking, "-Wl,-z,nodelete,-z,now", f"-Wl,-soname,{_SONAME}"]
        extension.libraries = ["dl"]
        super(BuildExtensions, self).build_extension(extension)
