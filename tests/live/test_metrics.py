import json
import shutil
import socket
import struct
import subprocess
import sys
import urllib.parse

import pytest
from prometheus_client import CollectorRegistry, Gauge, generate_latest

import cuda_monitor as cm
from tests.live.fakes import HOSTILE_NAMES, SECOND, get, kernels, second, wait_for, with_health

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="needs prometheus and promtool",
)


def a_bit_of_everything():
    builder = second()
    builder.scope("step", 1, 2001)
    builder.kernel("gemm", 10, 10 + SECOND // 4, launch=5)
    builder.memcpy(20, 30, bytes=4096)
    builder.add("counters", start=1, end=2, sm_activity=0.5)
    builder.add("environment", timestamp=1, power=250_000, sm_clock=1980, gpu_temperature=60)
    return with_health(builder.tables(), dropped=7)


def test_it_joins_and_leaves_the_applications_registry(start_watch, tmp_path):
    registry = CollectorRegistry()
    Gauge("app_queue", "Theirs.", registry=registry).set(3)
    watch, monitor = start_watch(registry=registry, dump_dir=tmp_path)
    monitor.feed(a_bit_of_everything())
    watch.dump()
    assert watch.metrics_url is None
    for name, labels, value in [
        ("kernel_duration_seconds_count", {"kernel": "gemm"}, 1),
        ("kernel_duration_seconds_sum", {"kernel": "gemm"}, 0.25),
        ("kernel_duration_seconds", {"kernel": "gemm", "quantile": "0.99"}, 0.25),
        ("scope_duration_seconds_sum", {"scope": "step"}, 2e-6),
        ("scope_kernels_total", {"scope": "step"}, 1),
        ("scope_kernel_seconds_total", {"scope": "step"}, 0.25),
        ("device_busy_seconds_total", {"device": "0"}, 0.25),
        ("device_busy_ratio", {"device": "0"}, 0.25),
        ("device_copied_bytes_total", {"device": "0", "direction": "htod"}, 4096),
        ("device_sm_activity_ratio", {"device": "0"}, 0.5),
        ("device_power_watts", {"device": "0"}, 250),
        ("device_sm_clock_hertz", {"device": "0"}, 1.98e9),
        ("lost_records_total", {"reason": "dropped"}, 7),
        ("memory_bytes", {"part": "records"}, 12345),
        ("dumps_total", {"reason": "request"}, 1),
        ("recorded_seconds_total", {}, 1),
    ]:
        found = registry.get_sample_value(f"cuda_monitor_{name}", labels)
        assert found == pytest.approx(value, rel=0.02), name
    with pytest.raises(cm.Error, match="Another watch"):
        start_watch(registry=registry)
    watch.stop()
    assert b"cuda_monitor" not in generate_latest(registry)
    assert registry.get_sample_value("app_queue") == 3


def test_its_failure_leaves_the_applications_metrics(start_watch, monkeypatch):
    registry = CollectorRegistry()
    watch, _ = start_watch(registry=registry)
    Gauge("app_queue", "Theirs.", registry=registry).set(3)
    monkeypatch.setattr(watch._statistics, "snapshot", lambda: 1 / 0)
    with pytest.warns(cm.MonitorWarning, match="Collecting metrics failed"):
        assert registry.get_sample_value("app_queue") == 3


def test_it_serves_on_loopback_and_frees_the_port(start_watch):
    watch, _ = start_watch(metrics_port=0)
    address = urllib.parse.urlsplit(watch.metrics_url)
    assert address.hostname == "127.0.0.1"
    assert b"cuda_monitor_hangs_total 0" in get(watch.metrics_url)
    watch.stop()
    assert start_watch(metrics_port=address.port)[0].metrics_url == address.geturl()


def test_it_needs_no_server_from_the_client(start_watch, monkeypatch):
    """Before release 0.20, the client's function returns nothing."""
    monkeypatch.setattr("prometheus_client.start_http_server", lambda *_: None)
    assert b"cuda_monitor_hangs_total 0" in get(start_watch(metrics_port=0)[0].metrics_url)


def test_a_broken_connection_is_logged_and_not_printed(start_watch, capsys, caplog):
    caplog.set_level("DEBUG", "cuda_monitor")
    watch, _ = start_watch(metrics_port=0)
    port = urllib.parse.urlsplit(watch.metrics_url).port
    with socket.create_connection(("127.0.0.1", port)) as client:
        reset_on_close = struct.pack("ii", 1, 0)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset_on_close)
        get(watch.metrics_url)
    wait_for(lambda: "ConnectionResetError" in caplog.text)
    assert capsys.readouterr().err == ""


def test_a_busy_port_warns_and_recording_goes_on(start_watch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with pytest.warns(cm.MonitorWarning, match="cannot be served"):
            watch, monitor = start_watch(metrics_port=taken.getsockname()[1])
        monitor.feed(kernels("a"))
    assert (watch.metrics_url, len(watch.stats())) == (None, 1)


def test_a_missing_client_gets_a_hint(start_watch, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(cm.UnavailableError, match="pip install prometheus-client"):
        start_watch(metrics_port=0)


@needs_prometheus
def test_promtool_finds_nothing_to_object_to(start_watch, tmp_path):
    watch, monitor = start_watch(metrics_port=0, dump_dir=tmp_path)
    monitor.feed(a_bit_of_everything(), kernels(HOSTILE_NAMES, 1))
    text = get(watch.metrics_url)
    result = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True)
    assert b"gemm" in text
    assert (result.returncode, result.stdout + result.stderr) == (0, b"")


@needs_prometheus
def test_a_prometheus_server_reads_the_launches_and_hostile_names(start_watch, tmp_path):
    watch, monitor = start_watch(metrics_port=0)
    monitor.feed(kernels(["plain"] * 700 + HOSTILE_NAMES), kernels(["plain"] * 300, 1))
    target = urllib.parse.urlsplit(watch.metrics_url).netloc
    job = {"job_name": "job", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
    (tmp_path / "config.yml").write_text(json.dumps({"scrape_configs": [job]}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def query(expression):
        try:
            reply = get(f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}")
        except OSError:
            return []
        return json.loads(reply)["data"]["result"]

    command = ["prometheus", "--config.file=config.yml", "--storage.tsdb.path=data"]
    server = subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=tmp_path)
    try:
        assert wait_for(lambda: query("up"), 60)[0]["value"][1] == "1"
        series = query("cuda_monitor_kernel_duration_seconds_count")
        injected = query("injected_metric")
    finally:
        server.kill()
        server.wait()
    counts = {found["metric"]["kernel"]: int(found["value"][1]) for found in series}
    short = [name.replace("\udcff", "\\udcff") for name in HOSTILE_NAMES if len(name) < 100]
    long = [name for name in counts if name.startswith("xxx") and len(name) < 600]
    assert counts == {"plain": 1000, "other": 0, **dict.fromkeys(short + long, 1)}
    assert (len(long), injected) == (2, [])
