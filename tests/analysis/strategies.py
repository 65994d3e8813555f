"""Random traces on a short time axis, so that ties, overlaps and empty intervals are common."""

from hypothesis import given, settings
from hypothesis import strategies as st

from cuda_monitor.analysis import attribution
from tests.synthetic import Builder

WORKER = 3
times = st.integers(0, 30)
spans = st.tuples(times, st.integers(0, 20)).map(lambda pair: (pair[0], sum(pair)))
threads = st.integers(1, WORKER)
small = st.integers(0, 2)


def holds_for(*strategies):
    def decorate(test):
        return settings(derandomize=True, deadline=None, max_examples=60)(given(*strategies)(test))

    return decorate


@st.composite
def traces(draw):
    """Ranges that need not nest, on two threads and a worker, with work of every kind."""
    builder = Builder(worker_threads=frozenset({WORKER}))
    builder.call("cudaFree", 0, 0)
    for name, span, thread in draw(st.lists(st.tuples(st.sampled_from("abc"), spans, threads))):
        builder.scope(name, *span, thread)
    kinds = st.sampled_from(["x", "y", "ncclAllReduce", "copy", "memset"])
    work = st.tuples(kinds, spans, st.none() | times, threads, small, small)
    for kind, span, launch, thread, device, stream in draw(st.lists(work, max_size=25)):
        where = {"launch": launch, "thread": thread, "device_id": device, "stream_id": stream}
        if kind == "copy":
            builder.memcpy(*span, **where)
        elif kind == "memset":
            builder.memset(*span, **where)
        else:
            builder.kernel(kind, *span, **where)
    return builder.trace()


def ranges_around(trace, row):
    """The attribution rule, written plainly: the ranges around a row's launch, outermost first."""
    calls = [call for call in trace.api_calls if call.correlation_id == row.correlation_id]
    if not calls:
        return []
    call, ranges = calls[0], list(trace.ranges)

    def stack(thread):
        own = [r for r in ranges if r.thread_id == thread and r.start <= call.start < r.end]
        return sorted(own, key=lambda r: (r.start, -r.end, r.id))

    found = stack(call.thread_id)
    if call.thread_id == WORKER:
        # Who the host is has tests of its own.
        moment = attribution.moments_at(trace._tables, call.start[None], call.thread_id[None])
        if moment.hosts[0] != WORKER:
            found = stack(moment.hosts[0]) + found
    return found
