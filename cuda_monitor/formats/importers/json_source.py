"""Getting JSON out of a file that may be compressed, re-saved, damaged or hostile."""

from __future__ import annotations

import gzip
import io
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from cuda_monitor._errors import TraceFormatError
from cuda_monitor.formats.files import GZIP_MAGIC
from cuda_monitor.formats.importers import _nesting
from cuda_monitor.formats.text import decode

MAX_DEPTH = 100
MAX_EXPANSION = 200
"""How many times its size a gzipped file may expand, once it has passed `FREE_BYTES`."""
FREE_BYTES = 64 << 20
MAX_BYTES = 8 << 30
"""The most that a gzipped file may expand to."""

_T = TypeVar("_T")
_CHUNK = 1 << 22
_OPENING = re.compile(rb"\s*+[\[{]")
_TOKENS = re.compile(
    rb"""(?:"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt])*+"|[^"nNiI+-]++|[-+](?=\d)|null)++"""
    rb'|(?P<string>"(?:[^"\\]++|\\.)*+")|(?P<number>[-+]?(?i:nan|inf(?:inity)?))',
    re.DOTALL,
)
"""Matches a whole stretch that needs no repair, or one string or number that may."""
_BAD_IN_STRING = re.compile(
    rb"""\\(?:["\\/bfnrt]|ud[89ab]\w\w\\ud[c-f]\w\w|u(?!d[89a-f])[0-9a-f]{4})"""
    rb"|(?P<bad>[\\\x00-\x1f])",
    re.IGNORECASE,
)


def parse(path: Path, convert: Callable[[bytes], _T]) -> _T:
    """`convert` of the file's JSON text, which it parses with msgspec."""
    text = decode(_read(path)).encode()
    if not _OPENING.match(text):
        problem = "it does not begin as JSON does" if text.strip() else "it is empty"
        raise not_a_trace(path, problem)
    depth, unclosed = _nesting.measure(text)
    if depth > MAX_DEPTH:
        raise not_a_trace(path, f"it is nested {depth:,} levels deep, and the limit is {MAX_DEPTH}")
    if unclosed:
        raise _truncated(path)
    try:
        try:
            return convert(text)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return convert(_repaired(text))
    except (msgspec.DecodeError, RecursionError) as error:
        raise not_a_trace(path, str(error)) from error


def not_a_trace(path: Path, problem: str) -> TraceFormatError:
    """The error for a file that is something else."""
    return TraceFormatError(
        f"{path} is not a trace: {problem}. Expected a saved trace, or Chrome JSON from"
        " torch.profiler or cuda_monitor."
    )


def _truncated(path: Path) -> TraceFormatError:
    return TraceFormatError(
        f"{path} is truncated: it ends in the middle of its data. Its writer may not have"
        " finished; export or copy it again."
    )


def _read(path: Path) -> bytearray:
    try:
        with path.open("rb") as file:
            if file.peek(2).startswith(GZIP_MAGIC):
                return _expand(path, io.BytesIO(file.read()))
            text = bytearray()
            while _worth_reading(text) and (chunk := file.read(_CHUNK)):
                text += chunk
            return text
    except EOFError:
        raise _truncated(path) from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise TraceFormatError(
            f"{path} is a damaged gzip file ({error}). Copy it again."
        ) from error
    except OSError as error:
        raise TraceFormatError(f"Cannot read {path}: {error.strerror}.") from error


def _expand(path: Path, compressed: io.BytesIO) -> bytearray:
    text = bytearray()
    with gzip.GzipFile(fileobj=compressed) as stream:
        while _worth_reading(text) and (chunk := stream.read(_CHUNK)):
            text += chunk
            limit = min(max(FREE_BYTES, MAX_EXPANSION * compressed.tell()), MAX_BYTES)
            if len(text) > limit:
                raise TraceFormatError(
                    f"{path} expands past the limit for a gzipped trace: {MAX_EXPANSION} times its"
                    f" size, and at most {MAX_BYTES >> 30} GiB. If you trust it, gunzip it first."
                )
    return text


def _worth_reading(text: bytearray) -> bool:
    """Whether the text begins as JSON does. A huge file of another kind is not read further."""
    return decode(text[:64]).lstrip()[:1] in ("", "{", "[")


def _repaired(text: bytes) -> bytes:
    """The text without the faults that torch.profiler is known to write.

    They are `inf` and `nan` for numbers, and names with control characters or stray backslashes,
    such as those of a byte that `decode` spelt out.
    """

    def escaped(match: re.Match[bytes]) -> bytes:
        return b"\\u%04x" % match[0][0] if match["bad"] else match[0]

    def mended(match: re.Match[bytes]) -> bytes:
        if match.lastgroup == "string":
            return _BAD_IN_STRING.sub(escaped, match[0])
        return b"null" if match.lastgroup == "number" else match[0]

    return _TOKENS.sub(mended, text)
