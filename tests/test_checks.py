import math
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from cuda_monitor import _checks
from cuda_monitor._errors import UsageError


@pytest.mark.parametrize(
    ("check", "good", "bad"),
    [
        (_checks.whole_number, [1, np.int8(3)], [0, 2.0, None]),
        (partial(_checks.whole_number, least=0, optional=True), [0, None], [-1]),
        (partial(_checks.number, above=1), [1.5, np.float32(2)], [1, math.inf]),
        (partial(_checks.byte_count, least=64), [64, 1e9, np.uint64(99)], [63, 1 << 62]),
        (_checks.seconds, [1e-3, 60], [0, 1e300, None]),
        (_checks.timeout, [0, None, math.inf], [-1, "1"]),
        (_checks.port, [0, 65535], [65536, "80"]),
        (_checks.host, ["::1"], [None, b"localhost"]),
        (_checks.folder, ["a", Path("a")], [b"a", "a\0", Path("a\0"), 3]),
        (partial(_checks.function, example="print"), [print, list, partial(print)], [None, "f"]),
    ],
)
def test_what_passes_and_what_is_refused(check, good, bad):
    for value in good:
        check("option", value)
    for value in [*bad, True, math.nan, np.ones(2)]:
        with pytest.raises(UsageError, match=r"^option .*, not "):
            check("option", value)


def test_the_checks_do_not_import_numpy():
    program = "import sys, cuda_monitor._checks; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[1])
