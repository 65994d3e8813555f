"""Runs each test marked `gpu` in a fresh process, once for each copy of libcupti under test.

`CUDA_MONITOR_TEST_LIBCUPTI` lists the copies: paths separated by ":", where the word `default`
stands for the one that the package picks by itself. The marker's options:

    exclusive=True  needs the GPU to itself; select with `-m exclusive`, and run without xdist
    once=True       one copy is enough
    v2=True         needs v2 records (CUPTI 13.3 or newer)
    cupti12=True    uses no framework, so it also runs on a CUPTI 12 copy
    many_nodes=True goes past the limit on graphs of CUPTI 12.9 and 13.0.0
    timeout=90      seconds before the process dumps its stacks and is killed

A test that takes a `libcupti` argument gets its `machine.Libcupti`. The process is another pytest
that runs this one test, and it must also exit cleanly. What passing tests print is listed at the
end of the report. Every trace that a test or its children record must have its GPU times
between the start of the test and the present, by the wall clock.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from tests.gpu import machine
from tests.gpu.machine import Libcupti

_JOB = os.environ.pop("CUDA_MONITOR_TEST_JOB", None)
_PRINTED = "printed by GPU tests"


@dataclass(frozen=True)
class Options:
    """The arguments of the `gpu` marker."""

    exclusive: bool = False
    once: bool = False
    v2: bool = False
    cupti12: bool = False
    many_nodes: bool = False
    timeout: float = 90

    @classmethod
    def of(cls, node):
        """A test's options, the nearest marker winning. None if it is not a GPU test."""
        markers = list(node.iter_markers("gpu"))[::-1]
        if not markers:
            return None
        return cls(**{key: value for marker in markers for key, value in marker.kwargs.items()})

    def choose(self, copies):
        """The copies to run the test with."""
        fit = [c for c in copies if (c.has_v2 or not self.v2) and (self.cupti12 or not c.is_12)]
        fit = [c for c in fit if not (self.many_nodes and c.has_graph_limit)]
        return fit[:1] if self.once else fit


def in_child():
    """Whether this is the process of one GPU test."""
    return _JOB is not None


def install(config):
    """Register the plugin for this process's role."""
    config.addinivalue_line("markers", "exclusive: a GPU test that needs the GPU to itself")
    if _JOB is not None:
        plugin = Child(json.loads(_JOB))
    elif hasattr(config, "workerinput"):
        plugin = Parent(config.workerinput["libcupti"])
    else:
        try:
            plugin = Parent(machine.probe())
        except machine.ProbeError as error:
            raise pytest.UsageError(str(error)) from None
    config.pluginmanager.register(plugin, "gpu-harness")


class PerLibcupti:
    """Repeats each GPU test for the copies that suit it."""

    def __init__(self, found):
        self.found = found
        self.copies = [Libcupti(*copy) for copy in found]

    def pytest_generate_tests(self, metafunc):
        options = Options.of(metafunc.definition)
        if options is None:
            return
        if "libcupti" not in metafunc.fixturenames:
            metafunc.fixturenames.append("libcupti")
        chosen = [pytest.param(copy, id=copy.label) for copy in options.choose(self.copies)]
        metafunc.parametrize("libcupti", chosen or [pytest.param(None, id="unavailable")])


class Parent(PerLibcupti):
    """Starts a process for each GPU test and reports what came of it."""

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node):
        node.workerinput["libcupti"] = self.found

    def pytest_itemcollected(self, item):
        options = Options.of(item)
        if options is None:
            return
        if options.exclusive:
            item.add_marker("exclusive")
        item.add_marker(pytest.mark.timeout(options.timeout + 30))
        if not self.copies:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU, and there is none"))
        elif not options.choose(self.copies):
            need = f"needs CUPTI {'13.3' if options.v2 else '13.0'} or newer"
            item.add_marker(pytest.mark.skip(reason=f"{need} in CUDA_MONITOR_TEST_LIBCUPTI"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem):
        options = Options.of(pyfuncitem)
        if options is None:
            return None
        # A marker on a single parameter comes too late to repeat the test.
        libcupti = pyfuncitem.callspec.params.get("libcupti") or options.choose(self.copies)[0]
        with tempfile.TemporaryDirectory(prefix="gpu-test-") as folder:
            self._run(pyfuncitem, libcupti, options.timeout, Path(folder))
        return True

    def _run(self, item, libcupti, timeout, folder):
        result, output = folder / "result.json", folder / "output.txt"
        job = {"test": item.nodeid, "found": self.found, "result": str(result)}
        env = libcupti.environment()
        env |= {"CUDA_MONITOR_TEST_JOB": json.dumps(job), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        env.pop("PYTEST_ADDOPTS", None)
        command = [sys.executable, "-m", "pytest", str(item.path), f"--basetemp={folder / 'tmp'}"]
        command += ["-s", "-qq", "--no-summary", "--tb=short", "--runxfail"]
        command += ["-o", "verbosity_assertions=0", "-p", "pytest_timeout", "--timeout=0"]
        command += ["-p", "no:cacheprovider", "-p", "no:faulthandler"]
        status = _supervise(command, env, output, timeout)

        if printed := output.read_text(errors="replace").strip():
            print(printed)
            item.user_properties.append((_PRINTED, printed))
        outcome, text = json.loads(result.read_text()) if result.exists() else (None, "")
        if outcome == "failed":
            pytest.fail(text, pytrace=False)
        if status != 0 or outcome is None:
            ending = f"ran over {timeout} s" if status is None else f"ended with status {status}"
            when = f"after the test had {outcome}" if outcome else "before the test finished"
            pytest.fail(f"The process {ending} {when}. {text}", pytrace=False)
        if outcome == "skipped":
            pytest.skip(text)

    def pytest_terminal_summary(self, terminalreporter):
        printed = {
            report.nodeid: text
            for report in terminalreporter.stats.get("passed", [])
            for key, text in report.user_properties
            if key == _PRINTED
        }
        if printed:
            terminalreporter.section(_PRINTED)
        for test, text in sorted(printed.items()):
            terminalreporter.line(test, bold=True)
            terminalreporter.line(textwrap.indent(text, "    "))


def _supervise(command, env, output, timeout):
    """Run a process group to its end. Its leader's status, or None if it ran over."""
    with output.open("wb") as file:
        process = subprocess.Popen(
            command,
            env=env,
            cwd=machine.ROOT,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGABRT)  # faulthandler prints every thread's stack
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Child(PerLibcupti):
    """Runs one test in this process, and writes its outcome to a file."""

    def __init__(self, job):
        super().__init__(job["found"])
        self.test = job["test"]
        self.result = Path(job["result"])
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if "CUDA_MONITOR_LIBCUPTI" in os.environ:
            from cuda_monitor.cupti import library

            library.load()  # before any framework can load its own copy

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if item.nodeid == self.test]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        from cuda_monitor.trace import Trace
        from tests.gpu.checks import untimely_work

        began, make_trace, problems = time.time_ns(), Trace.__init__, []

        def make_and_check(trace, tables, **options):
            make_trace(trace, tables, **options)
            is_old_file = tables.info.pid != os.getpid() and (tables.info.end or 0) < began
            if not is_old_file:
                problems.extend(untimely_work(tables, began, time.time_ns()))

        # Traces are made on the monitor's threads too, where an assertion would go unseen.
        with mock.patch.object(Trace, "__init__", make_and_check):
            result = yield
        assert not problems, problems[:3]
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report):
        return report.outcome, "", ""

    def pytest_warning_recorded(self, warning_message):
        if warning_message.category.__module__.startswith(("cuda_monitor", "pytest")):
            print(f"{warning_message.category.__name__}: {warning_message.message}")

    def pytest_collectreport(self, report):
        if report.failed:
            self._write(report)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._write(report)

    def _write(self, report):
        skipped = report.skipped and report.longrepr[2].removeprefix("Skipped: ")
        self.result.write_text(json.dumps([report.outcome, skipped or report.longreprtext]))
