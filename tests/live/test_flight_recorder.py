import os
import signal
import sys
import threading
from dataclasses import replace

import pytest

import cuda_monitor as cm
from cuda_monitor.live.flight.ring import BatchRing, as_trace
from tests.live.fakes import SECOND, kernels, second, steps, wait_for
from tests.synthetic import MS


def held(ring):
    whole = as_trace(ring.batches())
    return list(whole.strings.take(whole["kernels"]["name_id"]))


def dumps(folder, reason="*"):
    return sorted(folder.glob(f"dump-*-{reason}"))


def kernel_names(path):
    trace = cm.load(path)
    return list(trace.names(trace.kernels))


def test_the_ring_keeps_the_last_seconds():
    ring = BatchRing(2.5, 1 << 20)
    for index, name in enumerate("abcdef"):
        ring.add(kernels(name, index))
    assert held(ring) == ["c", "d", "e", "f"]


def test_a_long_silence_does_not_empty_the_ring():
    ring = BatchRing(2, 1 << 20)
    ring.add(kernels("a"))
    for index in range(1, 1000):
        ring.add(second(index).tables())
    assert held(ring) == ["a"]
    assert len(ring.batches()) == 2


def test_records_that_a_long_hang_held_back_do_not_age_the_ring():
    ring = BatchRing(30, 1 << 20)
    ring.add(kernels("a"))
    flushed = second(61)
    flushed.kernel("held back", SECOND + 1, SECOND + 2)
    ring.add(flushed.tables())
    assert held(ring) == ["a", "held back"]


@pytest.mark.parametrize("scopes", [100, 10_000])
def test_a_busy_host_does_not_push_out_the_last_gpu_work(scopes):
    ring, polling = BatchRing(30, 100_000), steps([10] * scopes)
    ring.add(kernels("a"))
    for _ in range(100):
        ring.add(polling)
        assert ring.nbytes <= 100_000
    whole = as_trace(ring.batches())
    assert (held(ring), len(whole["ranges"]) > 500) == (["a"], True)
    assert "keep_bytes" in str(whole.health)


def test_the_ring_keeps_within_its_bytes():
    ring = BatchRing(1000, 50_000)
    for index in range(30):
        ring.add(kernels([str(index)] * 100, index))
        assert ring.nbytes <= 50_000
    assert held(ring)[-1] == "29"
    assert len(held(ring)) >= 300


def test_a_batch_larger_than_the_ring_keeps_its_end_and_says_so():
    ring = BatchRing(30, 20_000)
    ring.add(kernels("a" * 999 + "z"))
    assert 0 < ring.nbytes <= 20_000
    assert held(ring)[-1] == "z"
    assert "keep_bytes" in str(as_trace(ring.batches()).health)


def test_a_dump_is_an_up_to_date_trace_with_the_open_scopes(start_watch, tmp_path):
    watch, monitor = start_watch(dump_dir=tmp_path / "new" / "folder")
    monitor.feed(kernels("a"))
    builder = second(1)
    builder.scope("epoch", 2 * 10**9, 3 * 10**9)
    builder.kernel("b", 2 * 10**9 + 10, 2 * 10**9 + 20, launch=2 * 10**9 + 5)
    whole = builder.tables()
    own = {name: whole[name] for name in ("kernels", "api_calls")}
    monitor.waiting.append(replace(whole, arrays=own, context={"ranges": whole["ranges"]}))
    trace = cm.load(watch.dump())
    assert list(trace.names(trace.kernels)) == ["a", "b"]
    assert list(trace.scopes(trace.kernels)) == ["", "epoch"]
    assert len(watch.recent().kernels) == 2


def test_only_the_newest_dumps_stay_and_other_files_are_left(start_watch, tmp_path):
    (tmp_path / "dump-of-someone-else").mkdir()
    watch, _ = start_watch(dump_dir=tmp_path, max_dumps=2)
    paths = [watch.dump() for _ in range(4)]
    assert set(tmp_path.iterdir()) == {*paths[2:], tmp_path / "dump-of-someone-else"}


def test_dumps_keep_within_their_bytes(start_watch, tmp_path):
    def size(folder):
        return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())

    def dump_thrice(folder, limit):
        watch, monitor = start_watch(dump_dir=folder, max_dump_bytes=limit)
        monitor.feed(kernels("abc"))
        return [watch.dump() for _ in range(3)]

    one = size(dump_thrice(tmp_path / "free", 1 << 30)[0])
    assert dump_thrice(tmp_path / "two", one * 5 // 2)[1:] == dumps(tmp_path / "two")
    with pytest.raises(cm.Error, match="max_dump_bytes"):
        dump_thrice(tmp_path / "none", one // 2)
    assert size(tmp_path / "none") == 0


def test_two_watches_can_share_a_folder(start_watch, tmp_path):
    paths = {start_watch(dump_dir=tmp_path)[0].dump() for _ in range(2)}
    assert len(paths) == len(dumps(tmp_path)) == 2


def test_a_slow_step_gives_one_dump_with_its_late_kernels(start_watch, tmp_path):
    watch, monitor = start_watch(dump_dir=tmp_path, slow_factor=5)
    slow = steps([MS] * 99 + [80 * MS])
    monitor.feed(slow, kernels(["late"]))
    (path,) = wait_for(lambda: dumps(tmp_path, "slow"))
    monitor.feed(slow)
    watch.stop()
    assert dumps(tmp_path) == [path]
    assert kernel_names(path) == ["late"]
    assert "'step' took 80.0 ms" in (path / "report.txt").read_text()


def test_a_far_slower_step_is_not_hidden_by_a_slow_one(start_watch, tmp_path):
    watch, monitor = start_watch(dump_dir=tmp_path, slow_factor=5)
    monitor.feed(steps([MS] * 99 + [20 * MS]))
    wait_for(lambda: dumps(tmp_path))
    for duration in (30, 100, 900):
        monitor.feed(steps([duration * MS]))
    watch.stop()
    reports = "".join((path / "report.txt").read_text() for path in dumps(tmp_path))
    assert ("took 30.0 ms" in reports, "took 900 ms" in reports) == (False, True)


def test_a_noisy_thread_does_not_hide_another_exception(start_watch, tmp_path, monkeypatch):
    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    watch, _ = start_watch(dump_dir=tmp_path)
    noisy = [lambda: 1 / 0] * 2
    for target in (*noisy, lambda: {}["rare"], *noisy):
        thread = threading.Thread(target=target)
        thread.start()
        thread.join()
    watch.stop()
    _, rare = dumps(tmp_path)
    assert "KeyError: 'rare'" in (rare / "report.txt").read_text()


def test_a_handler_set_later_gets_the_signal_and_so_does_the_watch(start_watch, tmp_path):
    seen = []
    watch, _ = start_watch(dump_dir=tmp_path, dump_signal=signal.SIGUSR1)
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append(1))
    try:
        wait_for(lambda: signal.raise_signal(signal.SIGUSR1) or dumps(tmp_path, "signal"))
        for step in (lambda: None, watch.stop):
            step()
            seen.clear()
            signal.raise_signal(signal.SIGUSR1)
            assert seen == [1]
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_slow_last_step_is_dumped_at_stop(start_watch, tmp_path):
    watch, monitor = start_watch(dump_dir=tmp_path, slow_factor=5)
    monitor.waiting.append(steps([MS] * 99 + [80 * MS]))
    watch.stop()
    assert len(dumps(tmp_path, "slow")) == 1


def test_a_signal_dumps_and_reaches_the_programs_handler(start_watch, tmp_path):
    seen = []
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append(1))
    try:
        watch, monitor = start_watch(dump_dir=tmp_path, dump_signal=signal.SIGUSR1)
        monitor.waiting.append(kernels("a"))
        os.kill(os.getpid(), signal.SIGUSR1)
        (path,) = wait_for(lambda: dumps(tmp_path, "signal"))
        watch.stop()
        os.kill(os.getpid(), signal.SIGUSR1)
        wait_for(lambda: seen == [1, 1])
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert kernel_names(path) == ["a"]
    assert "test_a_signal_dumps" in (path / "report.txt").read_text()


def test_each_of_two_watches_hears_a_signal_until_it_stops(start_watch, tmp_path):
    first, _ = start_watch(dump_dir=tmp_path / "1", dump_signal=signal.SIGUSR2)
    start_watch(dump_dir=tmp_path / "2", dump_signal=signal.SIGUSR2)
    signal.raise_signal(signal.SIGUSR2)
    first.stop()
    wait_for(lambda: dumps(tmp_path / "2"))
    signal.raise_signal(signal.SIGUSR2)
    wait_for(lambda: len(dumps(tmp_path / "2")) == 2)
    assert len(dumps(tmp_path / "1")) == 1


def test_an_exception_in_the_block_is_dumped_and_arrives_unchanged(start_watch, tmp_path):
    error = KeyError("planted")
    with pytest.raises(KeyError) as caught, cm.Watch(dump_dir=tmp_path):
        raise error
    assert caught.value is error
    (path,) = dumps(tmp_path, "exception")
    assert "KeyError: 'planted'" in (path / "report.txt").read_text()


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_a_deliberate_exit_is_not_dumped(start_watch, tmp_path, kind):
    with pytest.raises(kind), cm.Watch(dump_dir=tmp_path):
        raise kind
    assert dumps(tmp_path) == []


def test_hooks_chain_and_are_restored(start_watch, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "excepthook", lambda *_: seen.append("main"))
    monkeypatch.setattr(threading, "excepthook", lambda _: seen.append("thread"))
    hooks = sys.excepthook, threading.excepthook
    watch, _ = start_watch(dump_dir=tmp_path)
    for _ in range(3):
        thread = threading.Thread(target=lambda: 1 / 0)
        thread.start()
        thread.join()
    assert len(dumps(tmp_path)) == 1, "a storm of failing threads gets one dump"
    sys.excepthook(ValueError, ValueError(), None)
    watch.stop()
    assert seen == ["thread"] * 3 + ["main"]
    assert len(dumps(tmp_path, "exception")) == 2
    assert (sys.excepthook, threading.excepthook) == hooks


def test_a_hook_set_later_stays_and_its_chain_still_works(start_watch, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "excepthook", lambda *_: seen.append("first"))
    watch, _ = start_watch(dump_dir=tmp_path)
    ours = sys.excepthook
    later = sys.excepthook = lambda *arguments: ours(*arguments)
    watch.stop()
    assert sys.excepthook is later
    later(ValueError, ValueError(), None)
    assert (seen, dumps(tmp_path)) == (["first"], [])


def test_a_dump_that_fails_warns_and_the_watch_goes_on(start_watch, tmp_path):
    watch, monitor = start_watch(dump_dir=tmp_path / "dumps", slow_factor=5)
    (tmp_path / "dumps").write_text("in the way")
    with pytest.warns(cm.MonitorWarning, match="slow scope failed") as caught:
        monitor.feed(steps([MS] * 99 + [80 * MS]))
        wait_for(lambda: len(caught))
    (tmp_path / "dumps").unlink()
    assert len(cm.load(watch.dump()).ranges) == 100
