"""The PEP 517 and PEP 660 backend: setuptools, after the sources are generated from the headers."""

from __future__ import annotations

import os
import sys

from setuptools import build_meta
from setuptools.build_meta import (
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from codegen import headers, render
from codegen.options import Options, as_environment

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, str | list[str]] | None


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    """NVIDIA's header wheels, unless this machine has new enough headers."""
    return [] if headers.find_local(_options(config_settings)) else list(headers.WHEELS)


get_requires_for_build_editable = get_requires_for_build_wheel


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    _generate(config_settings)
    return str(build_meta.build_wheel(wheel_directory, config_settings, metadata_directory))


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    headers.keep(_generate(config_settings))
    return str(build_meta.build_editable(wheel_directory, config_settings, metadata_directory))


def _options(settings: Settings) -> Options:
    os.environ.update(as_environment(settings))  # That is where setup.py finds them.
    return Options.from_environment()


def _generate(settings: Settings) -> headers.Headers:
    """Render the templates before setuptools lists the package's files."""
    options = _options(settings)
    found = headers.find(options)
    print(f"cuda_monitor: using {found}", file=sys.stderr)
    render.generate(found, options)
    return found
