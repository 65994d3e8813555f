"""The text of a JSON file."""

from __future__ import annotations

import json


def decode(data: bytes | bytearray) -> str:
    """The text in any encoding that JSON allows. A byte that does not fit is spelt out."""
    return data.decode(json.detect_encoding(data), "backslashreplace")
