import subprocess
import sys
from typing import NamedTuple

import pytest

import cuda_monitor as cm
from codegen import headers
from codegen.options import Options
from cuda_monitor.cli import main
from cuda_monitor.formats import find_traces
from tests.cli.support import COMMAND, PROGRAM_SOURCE, execute, write
from tests.standin import build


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


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    path, folder = tmp_path_factory.mktemp("bin") / "program", build.folder()
    includes = [f"-isystem{each}" for each in headers.find(Options.from_environment()).include_dirs]
    libraries = [folder / build.DRIVER, folder / build.CUPTI, "-pthread", "-ldl"]
    subprocess.run(["cc", "-g", *includes, PROGRAM_SOURCE, *libraries, "-o", path], check=True)
    return path


@pytest.fixture
def run_shell(tmp_path, program):
    """Runs a shell script in which `$P` is the program. Gives the process, and traces by rank."""

    def run(source, *options, **variables):
        script = write(tmp_path / "job.sh", "#!/bin/sh\n" + source)
        script.chmod(0o755)
        variables = {**build.environment(), "P": program, "PYTHON": sys.executable, **variables}
        done = execute(
            *COMMAND, "run", "-qo", "job", *options, "job.sh", env=variables, cwd=tmp_path
        )
        assert done.returncode == 0, done.stderr
        job = tmp_path / "job"
        traces = [cm.load(path) for path in find_traces(job)] if job.exists() else []
        return done, sorted(traces, key=lambda trace: (trace.info.rank or 0, trace.info.start))

    return run
