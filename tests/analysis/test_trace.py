import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import cuda_monitor as cm
from cuda_monitor.tables import Health, Tables
from tests.synthetic import Builder


@pytest.fixture
def trace():
    b = Builder()
    b.scope("step", 0, 10, metadata_id='{"n": 1}')
    b.kernel("late", 1500, 2000, launch=2)
    b.kernel("early", 0, 30, launch=1)
    return b.trace()


def test_kinds_are_record_arrays_in_start_order(trace):
    assert isinstance(trace.kernels, np.recarray)
    assert (trace.kernels.end - trace.kernels.start).tolist() == [30, 500]
    assert set(trace.kinds) == {"kernels", "api_calls", "ranges"}
    assert len(trace["overhead"]) == 0
    assert "overhead_kind" in trace["overhead"].dtype.names
    with pytest.raises(KeyError, match="Did you mean"):
        trace["kernals"]
    with pytest.raises(TypeError):
        list(trace)


def test_names_of_slices_rows_and_other_columns(trace):
    assert trace.names(trace.kernels[::-1]).tolist() == ["late", "early"]
    assert trace.names(trace.kernels[0]) == "early"
    assert trace.names(trace.kernels[:0]).tolist() == []
    assert trace.names(trace.ranges, "metadata_id").tolist() == ['{"n": 1}']
    for rows, column in [
        (trace.memcpys, "name_id"),
        (trace.kernels, "stream_id"),
        ("k", "name_id"),
    ]:
        with pytest.raises(cm.Error, match="string column"):
            trace.names(rows, column)


def test_traces_and_results_pickle(trace):
    copy, summary = pickle.loads(pickle.dumps((trace, trace.summary())))
    assert copy.summary().tolist() == summary.tolist()
    assert str(summary) == str(trace.summary())


def test_the_repr_tells_of_no_work_and_of_losses(trace):
    assert repr(trace) == "<Trace: 2 kernels on 1 device over 2.00 µs>"
    empty, lossy = cm.Trace(Tables()), cm.Trace(replace(trace._tables, health=Health(dropped=5)))
    for show in (repr, cm.Trace._repr_html_):
        assert "no GPU work" in show(empty)
        assert "5 dropped" in show(lossy)


def test_concat_takes_only_a_list_of_traces(trace):
    assert len(cm.concat(iter([trace, trace])).kernels) == 4
    for wrong in (trace, [], ["file.json"]):
        with pytest.raises(cm.Error, match="trace"):
            cm.concat(wrong)


def test_concat_warns_of_different_processes(trace):
    with pytest.warns(cm.MonitorWarning, match="different processes"):
        cm.concat([trace, Builder(pid=1).trace()])


def test_wrong_types_say_what_to_pass(trace):
    with pytest.raises(cm.Error, match="load"):
        cm.Trace("run")
    with pytest.raises(cm.Error, match="name of one scope"):
        trace.select(scope=["step"])


def test_a_summary_imports_no_heavy_package():
    code = (
        "import sys, cuda_monitor as cm; from cuda_monitor.tables import Tables;"
        "cm.Trace(Tables()).summary();"
        "print([m for m in ('rich', 'pyarrow', 'pandas', 'matplotlib') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
