"""The PEP 517 and PEP 660 backend: setuptools, after the sources are generated from the headers."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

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
    options = Options.from_environment({**os.environ, **as_environment(config_settings)})
    return [] if headers.find_local(options) else list(headers.WHEELS)


get_requires_for_build_editable = get_requires_for_build_wheel


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    with _generated_sources(config_settings):
        return str(build_meta.build_wheel(wheel_directory, config_settings, metadata_directory))


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    with _generated_sources(config_settings):
        return str(build_meta.build_editable(wheel_directory, config_settings, metadata_directory))


@contextmanager
def _generated_sources(settings: Settings) -> Iterator[None]:
    """Render the templates, and pass the settings on to setup.py through the environment."""
    with mock.patch.dict(os.environ, as_environment(settings)):
        options = Options.from_environment()
        found = headers.find(options)
        print(f"cuda_monitor: using {found}", file=sys.stderr)
        render.generate(found, options)
        yield
