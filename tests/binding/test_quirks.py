"""The table of quirks is the only place that knows CUPTI's versions."""

import re
from pathlib import Path

import pytest

import cuda_monitor
from cuda_monitor.cupti.quirks import Quirk, affected_releases


@pytest.mark.parametrize(
    ("quirk", "words"),
    [
        (Quirk.DISABLE_DEADLOCK, "up to 13.0.0"),
        (Quirk.GRAPH_BUFFER_REUSE, "12.9 to 13.0.0"),
        (Quirk.NO_AUTOMATIC_RANGES, "12.8"),
        (Quirk.FLUSH_RACE, "from 13.2"),
        (Quirk.GRAPH_MODE_STICKS, "from 13.5"),
        (Quirk.WORKER_DEADLOCK, "all"),
    ],
)
def test_releases_are_named_as_nvidia_names_them(quirk, words):
    assert affected_releases(quirk) == words


def test_no_other_source_file_has_a_version_number():
    sources = [p for p in Path(cuda_monitor.__path__[0]).rglob("*") if p.suffix in (".py", ".pyx")]
    version = re.compile(r"[<>]=? *13_?0\d\d\d\b")
    assert [path.name for path in sources if version.search(path.read_text())] == ["quirks.py"]
