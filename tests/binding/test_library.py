"""Which libcupti is chosen, and what is said when there is none."""

import ctypes
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest

import cuda_monitor as cm
from cuda_monitor.cupti import library
from tests.standin import CLASSIC, CUPTI_12, V2
from tests.standin.isolation import isolated

OVERRIDE = "CUDA_MONITOR_LIBCUPTI"
WHEEL_13 = "nvidia/cu13/lib/libcupti.so.13"
WHEEL_12 = "nvidia/cuda_cupti/lib/libcupti.so.12"


def stand_in(name="libcupti.so.13"):
    return Path(os.environ["STANDIN_FOLDER"], name)


def install(site, files, driver=13000):
    """Make `site` the only place with packages. A file with no text is a copy of libcupti."""
    for name, text in files.items():
        path = site / name
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(stand_in(), path) if text is None else path.write_text(text)
    del os.environ[OVERRIDE]
    os.environ["STANDIN_DRIVER_VERSION"] = str(driver)
    sys.path[:] = [str(site), *(entry for entry in sys.path if "-packages" not in entry)]
    folders = library._folders
    mock.patch.object(
        library, "_folders", lambda major: (path for path in folders(major) if site in path.parents)
    ).start()
    ctypes.CDLL(str(stand_in("libcuda.so.1")))


def torch_for(cuda):
    return {"torch/__init__.py": "1 / 0", "torch/version.py": f"cuda: Optional[str] = {cuda!r}\n"}


@isolated(V2, CLASSIC, CUPTI_12)
def test_the_named_library_is_opened_once(gpu):
    found = library.load()
    releases = {
        V2: ("13.5 Update 1", True),
        CLASSIC: ("13.0 Update 1", False),
        CUPTI_12: ("12.8", False),
    }
    assert (found.release, found.has_v2_records) == releases[gpu.settings.version]
    assert found.path == str(stand_in())
    assert OVERRIDE in found.reason
    assert library.load() is found


@pytest.mark.parametrize(
    ("extra", "driver", "chosen", "reason"),
    [
        ({}, 13000, WHEEL_13, "suits the driver"),
        ({}, 12080, WHEEL_12, "suits the driver"),
        (torch_for("12.8"), 13000, WHEEL_12, "torch will load"),
        (torch_for(None), 13000, WHEEL_13, "suits the driver"),
        ({"jax_cuda12_plugin/__init__.py": "1 / 0"}, 13000, WHEEL_12, "JAX will load"),
        (
            {**torch_for("12.1"), "torch/lib/libcupti-ab12.so.12": None},
            13000,
            "torch/lib/libcupti-ab12.so.12",
            "torch will load",
        ),
    ],
)
@isolated(V2)
def test_the_choice_among_installed_copies(tmp_path, extra, driver, chosen, reason):
    install(tmp_path, {WHEEL_13: None, WHEEL_12: None, **extra}, driver)
    found = library.load()
    assert found.path == str(tmp_path / chosen)
    assert reason in found.reason
    assert library.loaded_copies() == [found.path]


@isolated(V2)
def test_a_loaded_copy_comes_before_the_framework_s(gpu, tmp_path):
    install(tmp_path, {WHEEL_13: None, **torch_for("13.0")})
    assert library.load().path == str(stand_in().resolve())
    assert "loaded already" in library.load().reason


@isolated(V2)
def test_naming_a_second_copy_warns(gpu, tmp_path):
    os.environ[OVERRIDE] = str(shutil.copy(stand_in(), tmp_path))
    with pytest.warns(cm.MonitorWarning, match="loaded already, and only one copy"):
        library.load()


@pytest.mark.parametrize(("driver", "fix"), [(12080, "nvidia-cuda-cupti-cu12"), (11040, "Update")])
@isolated(V2)
def test_a_copy_too_new_for_the_driver_is_not_loaded(tmp_path, driver, fix):
    install(tmp_path, {WHEEL_13: None}, driver)
    with pytest.raises(cm.UnavailableError, match=fix):
        library.load()
    assert library.loaded_copies() == []


@isolated(V2)
def test_an_unusable_library_is_explained_and_can_be_put_right(gpu, tmp_path):
    (tmp_path / "text").write_text("no library")
    gpu.fail("cuptiGetVersion")
    for path, message in (
        (tmp_path / "absent", "is not a file"),
        (tmp_path / "text", "Cannot use"),
        (stand_in("libcuda.so.1"), "Cannot use .*cuptiGetVersion"),
        (stand_in(), "does not work with this driver"),
    ):
        os.environ[OVERRIDE] = str(path)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(library, "loaded_copies", list)
            with pytest.raises(cm.UnavailableError, match=message):
                library.load()
    gpu.fail("cuptiGetVersion", cm.cupti.Result.SUCCESS)
    assert library.load().version == V2


@isolated(V2)
def test_without_a_driver_cupti_is_never_loaded():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        pass
    else:  # Hide this machine's driver.
        mock.patch.object(
            ctypes, "CDLL", lambda name, real=ctypes.CDLL: real(f"absent-{name}")
        ).start()
    monitor = cm.Monitor()
    for call in (cm.cupti.version, cm.cupti.flush, cm.cupti.Subscriber, monitor.start):
        with pytest.raises(cm.UnavailableError, match="No NVIDIA driver"):
            call()
    assert not monitor.active
    assert library.loaded_copies() == []
