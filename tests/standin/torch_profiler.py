"""A torch that has only its profiler, which runs on the stand-in Kineto."""

import ctypes
import importlib
import os
import sys
from types import SimpleNamespace

NATIVE = """
import ctypes, os
kineto = ctypes.CDLL(os.environ["STANDIN_FOLDER"] + "/torch/libtorch_cpu.so")
kineto.kineto_stop.restype = kineto.kineto_on_demand.restype = ctypes.c_long
"""
PROFILER = """
from tests.standin.torch_profiler import Profile as profile
_is_profiler_enabled = False
"""


def import_torch(folder):
    """Import it from a new folder. Returns its Kineto."""
    ctypes.CDLL(os.environ["CUDA_MONITOR_LIBCUPTI"])
    (folder / "torch/autograd").mkdir(parents=True)
    (folder / "torch/__init__.py").write_text("from . import _C")
    (folder / "torch/_C.py").write_text(NATIVE)
    (folder / "torch/autograd/profiler.py").write_text(PROFILER)
    sys.path.insert(0, str(folder))
    importlib.import_module("torch.autograd.profiler")
    return sys.modules["torch._C"].kineto


class Profile:
    """Afterwards, `kineto_results` is the number of kernels that it saw."""

    def __init__(self, *, gpu=True):
        self._gpu = gpu
        self.kineto_activities = [SimpleNamespace(name="CUDA" if gpu else "CPU")]
        self.entered, self.kineto_results = False, None

    def __enter__(self):
        self.entered = sys.modules["torch.autograd.profiler"]._is_profiler_enabled = True
        sys.modules["torch._C"].kineto.kineto_start(self._gpu)
        return self

    def __exit__(self, *error):
        sys.modules["torch.autograd.profiler"]._is_profiler_enabled = False
        self.kineto_results = sys.modules["torch._C"].kineto.kineto_stop(self._gpu)


def profile_launches(gpu, count):
    """Launch kernels under the profiler, which must see them all."""
    with Profile() as profile:
        gpu.launch("theirs", count)
    assert profile.kineto_results == count
