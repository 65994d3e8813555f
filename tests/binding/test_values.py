"""What the binding accepts and raises, with no library loaded."""

import ctypes
import enum
import pickle

import numpy as np
import pytest

import cuda_monitor as cm
from cuda_monitor.cupti import ActivityKind, KernelFieldIds, Result, _calls
from cuda_monitor.cupti._values import address, check, field_ids, member

KERNEL = ActivityKind.CONCURRENT_KERNEL
ForeignKind = enum.IntEnum("ActivityKind", {"CONCURRENT_KERNEL": KERNEL.value})


@pytest.mark.parametrize(
    "value",
    [
        KERNEL,
        KERNEL.value,
        np.uint32(KERNEL),
        ForeignKind(KERNEL),
        "concurrent_kernel",
        KERNEL.name,
    ],
)
def test_an_enum_is_given_by_name_value_or_another_package_s_member(value):
    assert member(ActivityKind, value) is KERNEL


@pytest.mark.parametrize(
    ("value", "hint"),
    [("memcopy", "Did you mean 'memcpy'"), (9999, "Choose"), (None, "Choose"), (1.0, "Choose")],
)
def test_anything_else_gets_a_hint(value, hint):
    with pytest.raises(cm.Error, match=f"Unknown ActivityKind .*{hint}"):
        member(ActivityKind, value)


def test_a_selection_has_the_kind_first_and_nothing_twice():
    ids = KernelFieldIds
    assert field_ids(KERNEL, ["end", ids.START, "kind", "end"]) == [ids.KIND, ids.END, ids.START]
    assert field_ids(KERNEL, "start") == [ids.KIND, ids.START]
    assert field_ids(KERNEL, None) == list(ids)
    with pytest.raises(cm.Error, match="no selectable fields"):
        field_ids(ActivityKind.INVALID, None)


def test_a_failure_names_its_function_and_result_and_can_be_pickled():
    check("cuptiFine", Result.SUCCESS)
    with pytest.raises(cm.CuptiError) as caught:
        check("cuptiX", Result.ERROR_NOT_READY, "why")
    error = pickle.loads(pickle.dumps(caught.value))
    assert str(error) == "cuptiX failed with CUPTI_ERROR_NOT_READY: why"
    assert (error.function, error.code) == ("cuptiX", Result.ERROR_NOT_READY)
    with pytest.raises(cm.CuptiError, match="result 777"):
        check("cuptiX", 777)


def test_a_callback_must_be_native():
    function = ctypes.CDLL(None).getpid
    assert address(function) == ctypes.cast(function, ctypes.c_void_p).value
    with pytest.raises(cm.Error, match="native function"):
        address(print)


def test_a_call_s_plain_name_means_all_its_versions():
    every = _calls.numbers(ActivityKind.DRIVER, "cuMemcpyHtoD")
    (one,) = _calls.numbers(ActivityKind.DRIVER, "cuMemcpyHtoD_v2")
    assert one in every and len(every) > 2
    with pytest.raises(cm.Error, match=r"Did you mean 'cudaMalloc'"):
        _calls.numbers(ActivityKind.RUNTIME, "cudaMaloc")


@pytest.mark.parametrize(
    ("kind", "essential", "noisy"),
    [
        (ActivityKind.RUNTIME, "cudaLaunchKernelExC cudaGraphLaunch cudaFree", "cudaGetDevice"),
        (
            ActivityKind.DRIVER,
            "cuLaunchKernelEx cuMemsetD8Async cuCtxSynchronize",
            "cuKernelGetName",
        ),
    ],
)
def test_essential_and_noisy_calls(kind, essential, noisy):
    names = _calls.names(kind)
    assert {names[number] for number in _calls.essential(kind)} >= set(essential.split())
    assert noisy in {names[number] for number in _calls.noisy(kind)}
    assert not _calls.essential(kind) & _calls.noisy(kind)
