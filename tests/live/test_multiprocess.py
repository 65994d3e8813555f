"""Metrics under `PROMETHEUS_MULTIPROC_DIR`, read by a collector that knows nothing of watches."""

import errno
import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.openmetrics import exposition, parser

import cuda_monitor as cm
from cuda_monitor.live.metrics.dashboard import Scrape
from tests.live.fakes import HOSTILE_NAMES, SECOND, get, kernels, wait_for

COUNT = "kernel_duration_seconds_count"
WORKER = """
import os, sys
from unittest import mock
import prometheus_client
import cuda_monitor as cm
from tests.live.fakes import FakeMonitor, kernels
mock.patch("cuda_monitor.recording.monitor.AlwaysOnMonitor", FakeMonitor).start()
prometheus_client.Counter("requests", "The program's own.").inc()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    monkeypatch.setattr("cuda_monitor.live.metrics.multiprocess._WRITE_SECONDS", 0.02)
    return tmp_path


@pytest.fixture
def start_worker(folder):
    """Starts processes that run a program, print a line, and end when their input does."""
    with ExitStack() as stack:

        def start(program):
            source = WORKER + textwrap.dedent(program) + "print(flush=True); sys.stdin.read()"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            root = Path(__file__).parents[2]
            worker = subprocess.Popen([sys.executable, "-c", source], cwd=root, **pipes)
            assert stack.enter_context(worker).stdout.readline() == b"\n"
            return worker

        yield start


def server_registry(**options):
    registry = CollectorRegistry(**options)
    MultiProcessCollector(registry)
    return registry


def by_worker(name, **labels):
    return {
        sample.labels["worker"]: sample.value
        for family in server_registry().collect()
        for sample in family.samples
        if sample.name == f"cuda_monitor_{name}" and labels.items() <= sample.labels.items()
    }


def launching(count, duration):
    return f"cm.Watch().start()._monitor.feed(kernels(['gemm'] * {count}, duration={duration}))\n"


def test_workers_are_killed_replaced_and_end(start_worker, folder):
    first = start_worker(launching(2, SECOND // 4) + "os.fork() or os._exit(len(input()))\n")
    second = start_worker(launching(6, SECOND // 8))
    wait_for(lambda: by_worker(COUNT, kernel="gemm") == {"0": 2, "1": 6})
    wait_for(lambda: by_worker("device_busy_ratio") == {"0": 0.5, "1": 0.75})
    medians = by_worker("kernel_duration_seconds", kernel="gemm", quantile="0.5")
    assert medians == pytest.approx({"0": 0.25, "1": 0.125}, rel=0.02)

    first.kill()  # Its forked child lives on.
    wait_for(lambda: by_worker("device_busy_ratio") == {"1": 0.75})
    assert list(by_worker("kernel_duration_seconds", kernel="gemm")) == ["1"]
    first.stdin.write(b"\n")
    third = start_worker(launching(1, SECOND // 10))
    wait_for(lambda: by_worker("device_busy_ratio") == {"0": 0.1, "1": 0.75})
    for worker in (second, third):
        worker.communicate()
        assert worker.returncode == 0
    assert by_worker(COUNT, kernel="gemm") == {"0": 3, "1": 6}
    assert by_worker("stalled_seconds") == {}
    assert server_registry().get_sample_value("requests_total") == 3
    assert len(list(folder.glob("*cuda-monitor*"))) == 6


def test_a_worker_of_multiprocessing_writes_its_last_batch(start_worker):
    start_worker("""
        import multiprocessing
        def work():
            cm.Watch().start()._monitor.waiting.append(kernels("aaa"))
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
    """)
    assert (by_worker(COUNT, kernel="a"), by_worker("stalled_seconds")) == ({"0": 3}, {})


def test_files_and_series_are_bounded_as_workers_and_names_change(start_watch, folder):
    for generation in range(12):
        watch, monitor = start_watch(max_series=3)
        monitor.feed(kernels(["always", f"a{generation}", f"b{generation}"]))
        watch.stop()
    names = Scrape(generate_latest(server_registry()).decode())[COUNT]
    assert names == {"other": 0, "always": 12, "a10": 1, "b10": 1, "a11": 1, "b11": 1}
    assert len(list(folder.iterdir())) == 3


def test_a_name_that_gives_way_is_counted_once(start_watch, folder):
    watch, monitor = start_watch(max_series=1)
    monitor.feed(kernels("aa"))
    wait_for(lambda: by_worker(COUNT, kernel="a"))
    monitor.feed(kernels("b", 1, duration=10**6))
    watch.stop()
    assert Scrape(generate_latest(server_registry()).decode())[COUNT] == {"other": 2, "b": 1}


def test_a_restarted_watch_counts_nothing_twice(start_watch, folder):
    watch, monitor = start_watch()
    monitor.feed(kernels("aa"))
    watch.stop()
    watch.start()
    monitor.feed(kernels("a", 1))
    watch.stop()
    assert by_worker(COUNT, kernel="a") == {"0": 3}


@pytest.mark.parametrize("collector_first", [True, False])
def test_a_registry_that_reads_the_folder_has_each_metric_once(
    start_watch, folder, collector_first
):
    start_watch()[0].stop()
    registry = CollectorRegistry(auto_describe=True)
    if collector_first:
        MultiProcessCollector(registry)
    watch, monitor = start_watch(registry=registry, metrics_port=0)
    if not collector_first:
        MultiProcessCollector(registry)
    monitor.feed(kernels("a"))
    wait_for(lambda: by_worker(COUNT, kernel="a"))
    assert get(watch.metrics_url).count(b'_count{kernel="a"') == 1


def test_its_own_port_serves_only_this_watch(start_watch, folder):
    start_watch()[1].feed(kernels("aaaa"))
    watch, monitor = start_watch(metrics_port=0)
    monitor.feed(kernels("a"))
    assert Scrape(get(watch.metrics_url).decode())[COUNT] == {"other": 0, "a": 1}


def test_the_merged_text_is_valid_with_hostile_names(start_watch, folder):
    for _ in range(2):
        start_watch()[1].feed(kernels(["a", *HOSTILE_NAMES]))
    wait_for(lambda: len(by_worker(COUNT, kernel="a")) == 2)
    text = exposition.generate_latest(server_registry()).decode()
    families = {family.name: family for family in parser.text_string_to_metric_families(text)}
    found = {sample.labels["kernel"] for sample in families[f"cuda_monitor_{COUNT[:-6]}"].samples}
    assert len(found) == len(HOSTILE_NAMES) + 2
    assert HOSTILE_NAMES[0] in found


def test_top_adds_up_rates_but_not_quantiles(start_watch, folder):
    for count, duration in ((2, SECOND // 4), (6, SECOND // 8)):
        start_watch()[1].feed(kernels("a" * count, duration=duration))
    wait_for(lambda: len(by_worker("device_busy_ratio")) == 2)
    scrape = Scrape(generate_latest(server_registry()).decode())
    assert scrape.rates(COUNT, Scrape())["a"] == 8
    assert scrape.highest("kernel_duration_seconds:0.5") == pytest.approx({"a": 0.25}, rel=0.02)
    busy = scrape.rates("device_busy_seconds_total", Scrape())
    assert busy == {"0 of worker 0": 0.5, "0 of worker 1": 0.75}


@pytest.mark.filterwarnings("ignore::cuda_monitor.MonitorWarning")
def test_it_outlasts_a_folder_that_is_made_anew(start_watch, folder, tmp_path_factory):
    _, monitor = start_watch()
    shutil.move(folder, moved := tmp_path_factory.mktemp("old") / "folder")
    shutil.rmtree(moved)
    folder.mkdir()
    wait_for(lambda: by_worker("hangs_total"))
    monitor.feed(kernels("a"))
    start_watch()[1].feed(kernels("aa"))
    wait_for(lambda: by_worker(COUNT, kernel="a") == {"0": 1, "1": 2})


def test_a_full_disk_warns_and_loses_no_count(start_watch, folder):
    watch, monitor = start_watch()
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with (
        pytest.warns(cm.MonitorWarning, match="PROMETHEUS_MULTIPROC_DIR.*No space") as caught,
        mock.patch.object(Path, "write_bytes", side_effect=full),
    ):
        monitor.feed(kernels("aa"))
        wait_for(lambda: len(caught))
    watch.stop()
    assert by_worker(COUNT, kernel="a") == {"0": 2}


def test_without_the_client_the_variable_alone_asks_for_nothing(start_watch, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    start_watch()[0].stop()
    assert list(folder.iterdir()) == []
