"""`when_imported`."""

import importlib
import importlib.util
import sys
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from threading import Thread

import pytest

from cuda_monitor._import_hook import when_imported

NAME = "watched_package.part"


@pytest.fixture
def source(tmp_path, monkeypatch):
    """The file of a module that has not been imported."""
    (tmp_path / "watched_package").mkdir()
    path = tmp_path / "watched_package" / "part.py"
    path.write_text("value = 3")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield path
    for name in (NAME, "watched_package"):
        sys.modules.pop(name, None)


def test_each_function_is_called_once_after_the_module_has_run(source):
    seen = []
    when_imported(NAME, lambda module: seen.append(("first", module.value)))
    when_imported(NAME, lambda module: seen.append(("second", module.value)))
    assert "watched_package" not in sys.modules
    assert importlib.util.find_spec(NAME).loader.get_source(NAME) == "value = 3"
    assert seen == []

    module = importlib.import_module(NAME)
    importlib.reload(module)
    assert seen == [("first", 3), ("second", 3)]


def test_the_module_keeps_its_own_loader(source):
    when_imported(NAME, id)
    module = importlib.import_module(NAME)
    assert type(module.__loader__) is type(module.__spec__.loader) is SourceFileLoader


def test_a_module_that_is_imported_already_is_passed_at_once(source):
    module, seen = importlib.import_module(NAME), []
    when_imported(NAME, seen.append)
    assert seen == [module]


@pytest.mark.parametrize("ending", ["value = 3", "raise KeyError"])
def test_an_import_that_waits_for_the_caller_is_not_waited_for(source, monkeypatch, ending):
    seen = []

    def watch_from_another_thread():
        for _ in range(2):
            thread = Thread(target=when_imported, args=(NAME, lambda each: seen.append(each.value)))
            thread.start()
            thread.join(10)
            assert not thread.is_alive()

    monkeypatch.setattr(sys, "meanwhile", watch_from_another_thread, raising=False)
    source.write_text(f"import sys; sys.meanwhile(); {ending}")
    with suppress(KeyError):
        importlib.import_module(NAME)
    source.write_text("value = 3")
    importlib.import_module(NAME)
    assert seen == [3, 3]


def test_an_import_that_fails_does_not_count(source):
    seen = []
    when_imported(NAME, seen.append)
    when_imported("watched_package.missing", seen.append)
    source.write_text("raise KeyError")
    with pytest.raises(KeyError):
        importlib.import_module(NAME)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("watched_package.missing")
    assert seen == []

    source.write_text("value = 4")
    module = importlib.import_module(NAME)
    assert seen == [module]
