"""The build's switches."""

import os
import sys

import pytest

from codegen.options import BuildError, Options, as_environment


def options(settings):
    return Options.from_environment(as_environment(settings))


def test_the_default_is_a_plain_build_on_every_core():
    assert options(None) == Options(jobs=len(os.sched_getaffinity(0)))


def test_every_setting_is_read():
    settings = {
        "cupti-include": "/a",
        "cuda-include": "/b:/c",
        "jobs": ["2", "3"],
        "debug": "true",
        "coverage": "1",
        "sanitize": "address,undefined",
    }
    assert options(settings) == Options("/a", "/b:/c", 3, True, True, "address,undefined")


@pytest.mark.parametrize("word", ["0", "False", "no", "off"])
def test_a_switch_can_be_turned_off(word):
    assert not options({"debug": word}).debug


@pytest.mark.parametrize("jobs", ["0", "-1", "many", "1.5", "²"])
def test_a_bad_number_of_jobs(jobs):
    with pytest.raises(BuildError, match="jobs must be a positive whole number"):
        options({"jobs": jobs})


@pytest.mark.parametrize(("key", "meant"), [("cupti_include", "cupti-include"), ("job", "jobs")])
def test_a_misspelt_setting_gets_a_suggestion(key, meant):
    with pytest.raises(BuildError, match=f"Did you mean '{meant}'"):
        options({key: "1"})


def test_the_settings_of_other_tools_pass():
    assert as_environment({"editable_mode": "compat", "--build-option": "-q"}) == {}


def test_another_system_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(BuildError, match="only Linux"):
        options(None)
