"""Types of option values that several commands share."""

from __future__ import annotations

import argparse
import math


def non_negative(text: str) -> float:
    """A finite number that is 0 or more."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return value


def positive(text: str) -> float:
    """A finite number above 0."""
    if (value := non_negative(text)) == 0:
        raise argparse.ArgumentTypeError("it must be above 0")
    return value


def count(text: str) -> int:
    """A whole number above 0."""
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
