"""The layout of lanes that the plot and the HTML report share."""

from cuda_monitor.display.lanes import Room, layout
from tests.analysis.strategies import holds_for, traces
from tests.synthetic import T0, Builder

AMPLE = Room(lanes=1000, streams=1000, threads=1000, levels=1000, has_calls=True)


def bars(tables, **room):
    lanes, strings, hidden = layout(tables, AMPLE._replace(**room))
    return [(lane.label, strings.take(lane.name_id).tolist()) for lane in lanes], hidden


@holds_for(traces())
def test_every_row_has_a_bar_and_only_those_of_a_stream_can_overlap(trace):
    lanes, _, hidden = layout(trace._tables, AMPLE)
    shown = sum(len(lane.start) for lane in lanes if lane.is_stream or "thread" in lane.label)
    assert (shown, hidden) == (sum(len(trace[kind]) for kind in trace.kinds), 0)
    for lane in lanes:
        assert lane.is_stream or (lane.start[1:] >= lane.end[:-1]).all()


def test_start_end_ranges_have_lanes_of_their_own():
    b = Builder(thread_names={100: "main"})
    b.scope("first", 0, 50, source="nvtx_start_end")
    b.scope("second", 5, 90, source="nvtx_start_end")
    b.scope("step", 10, 20)
    b.kernel("k", 30, 40, launch=15)
    assert bars(b.tables())[0] == [
        ("GPU 0 stream 7", ["k"]),
        ("GPU 0 scopes", ["step"]),
        ("main scopes", ["step"]),
        ("main NVTX start/end", ["first"]),
        ("main NVTX start/end", ["second"]),
        ("main calls", ["cudaLaunchKernel"]),
    ]


def test_ranges_that_were_left_open_do_not_crowd_out_the_steps():
    b = Builder()
    for number in range(10):
        b.scope(f"open {number}", number, 100)
    b.scope("step", 20, 30)
    b.scope("step", 30, 40)
    shown = [("thread 100 scopes", ["open 0"]), ("thread 100 scopes", ["step", "step"])]
    assert bars(b.tables(), levels=2) == (shown, 9)


def test_the_quietest_streams_and_threads_are_left_out_and_streams_come_first():
    b = Builder()
    for number in range(1, 4):
        b.kernel("k", 0, number, stream_id=number)
        b.scope("s", 0, 100 - number, thread=number)
    shown, hidden = bars(b.tables(), streams=2, threads=2, lanes=3)
    labels = ["GPU 0 stream 2", "GPU 0 stream 3", "thread 1 scopes"]
    assert ([label for label, _ in shown], hidden) == (labels, 3)


def test_a_scope_around_a_selection_does_not_widen_its_timeline():
    b = Builder()
    b.scope("epoch", 0, 1000)
    b.kernel("k", 510, 520, launch=500)
    lanes = layout(b.trace().select(start=T0 + 400)._tables, AMPLE).lanes
    (scope,) = [lane for lane in lanes if lane.label == "thread 100 scopes"]
    assert (scope.start.tolist(), scope.end.tolist()) == ([T0 + 500], [T0 + 520])
