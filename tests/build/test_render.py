"""Generated files: rewritten only when they change, and kept out of git."""

import copy

from codegen import render
from codegen.options import ROOT


def test_only_what_changed_is_rewritten(model, tmp_path):
    everything = [tmp_path / path for path in render.outputs()]
    assert render.render(model, tmp_path) == everything
    times = [path.stat().st_mtime_ns for path in everything]

    assert render.render(model, tmp_path) == []
    assert [path.stat().st_mtime_ns for path in everything] == times

    newer = copy.deepcopy(model)
    newer.enums["CUpti_runtime_api_trace_cbid"]["CUPTI_RUNTIME_TRACE_CBID_cudaNovelty"] = 9999
    [changed] = render.render(newer, tmp_path)
    assert '9999: "cudaNovelty"' in changed.read_text()


def test_git_ignores_every_generated_file():
    patterns = [line[1:] for line in (ROOT / ".gitignore").read_text().split() if line[0] == "/"]
    ignored = {
        path for pattern in patterns if "*" not in pattern[:-1] for path in ROOT.glob(pattern)
    }
    assert {ROOT / "cuda_monitor" / path for path in render.outputs()} <= ignored
