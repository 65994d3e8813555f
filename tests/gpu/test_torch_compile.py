"""Scopes in a function that Inductor compiles."""

import pytest

import cuda_monitor as cm
from tests.gpu.checks import counts


@pytest.mark.gpu(once=True, timeout=180)
def test_scopes_do_not_stop_inductor_from_fusing():
    import torch

    stored = cm.scope("stored")

    @cm.scope("decorated")
    def activation(x):
        return x.relu()

    @torch.compile(fullgraph=True)
    def function(x):
        for index in range(3):
            with cm.scope("layer", index=index), stored:
                x = activation(x.sin()) + 1
        return x

    x = torch.linspace(0, 1, 1024, device="cuda")
    expected = x
    for _ in range(3):
        expected = expected.sin().relu() + 1
    function(x)
    with torch.compiler.set_stance("fail_on_recompile"), cm.Monitor() as monitor:
        with cm.scope("outside"):
            result = function(x)
        torch.cuda.synchronize()
    trace = monitor.trace

    torch.testing.assert_close(result, expected)
    assert list(trace.scopes(trace.kernels)) == ["outside"], counts(trace)
    assert trace.names(trace.kernels)[0].startswith("triton_"), counts(trace)
    assert counts(trace, "ranges")["outside"] == 1
    assert trace.info.start <= trace.kernels.start[0] <= trace.kernels.end[0] <= trace.info.end
