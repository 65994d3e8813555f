from typing import NamedTuple

import pytest

from cuda_monitor.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    def assert_mistake(self, *words):
        """The command refused in one line that holds these words."""
        assert (self.code, self.out, self.err.count("\n")) == (2, "", 1), self
        assert all(word in self.err for word in words), self.err


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in a scratch folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        code = main(list(map(str, arguments)))
        return Outcome(code, *capsys.readouterr())

    return run
