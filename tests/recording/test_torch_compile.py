"""Scopes under torch.compile. Importing torch is slow, so few processes share many checks."""

import importlib.util

import pytest

from tests.standin.isolation import run_script

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
PROGRAM = """
import torch

def function(x):
    with cm.scope("inside"):
        return x + 1

print(torch.compile(function, backend="eager", fullgraph={fullgraph})(torch.ones(1)).item())
"""


def run(source):
    done = run_script(source)
    assert done.returncode == 0, done.stderr
    return done


@needs_torch
def test_compiled_code_is_as_without_scopes_and_other_scopes_record():
    done = run("""
        import sys
        with cm.scope("before torch"):
            assert "torch" not in sys.modules
        from tests.recording import compiled_programs
        compiled_programs.check_graphs()
        compiled_programs.check_recording(Gpu())
        compiled_programs.check_export_and_trace()
    """)
    assert "does not know this version" not in done.stderr


@needs_torch
def test_scopes_can_be_first_used_while_torch_compiles():
    assert run(PROGRAM.format(fullgraph=True)).stdout == "2.0\n"


@needs_torch
def test_a_torch_without_the_private_names_gets_a_warning_and_runs():
    done = run(
        "import torch._dynamo.eval_frame as changed, unittest.mock\n"
        "with unittest.mock.patch.object(changed, 'skip_code', None):\n"
        "    cm.scope\n" + PROGRAM.format(fullgraph=False)
    )
    assert done.stdout == "2.0\n"
    assert "cm.scope does not know this version of torch.compile" in done.stderr
