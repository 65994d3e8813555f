"""Declares the extensions. The rest is in pyproject.toml and build_hooks.py."""

from setuptools import setup

from codegen.extensions import BuildExtensions, extensions

setup(ext_modules=extensions(), cmdclass={"build_ext": BuildExtensions})
