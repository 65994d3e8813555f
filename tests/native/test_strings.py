"""Interning and demangling."""

import ctypes
import gc

import pytest

from cuda_monitor._native.buffers.memory import Budget
from cuda_monitor._native.decode.decoder import BUFFER_SLACK
from cuda_monitor._native.decode.strings import readable
from cuda_monitor.recording import selection
from cuda_monitor.recording.batches.builder import SelectionDecoder
from tests.native.records import decode, pack, texts

NAMES = {"kernels": "name"}


def named(*addresses):
    return pack("concurrent_kernel", [{"name": address} for address in addresses])


def follow(decoder, *addresses):
    data, layout = named(*addresses)
    decoder.native.replay(data + bytes(BUFFER_SLACK), layout)


def take_names(decoder):
    tables = decoder.take().tables()
    return tables.strings.take(tables["kernels"]["name_id"]).tolist(), tables.health


@pytest.mark.parametrize(
    ("raw", "text"),
    [
        (b"_Z3addPfS_i", "add(float*, float*, int)"),
        (b"_ZN2at6kernelILi4EEEvv", "void at::kernel<4>()"),
        (b"_Znonsense", "_Znonsense"),
        (b"i", "i"),  # The demangler would take it for the type int.
        (b"bad \xff byte", "bad \\xff byte"),
        ("größe".encode(), "größe"),
        (b'"\\\n', '"\\\n'),
        (b"x" * 65536, "x" * 65536),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_names_become_text(raw, text):
    assert readable(raw) == text
    assert texts(decode(NAMES, named(8), pointers={8: raw}), "kernels") == [text]


def test_equal_names_share_an_id_and_a_null_pointer_is_empty():
    tables = decode(NAMES, named(8, 16, 0, 24, 8), pointers={8: b"a", 16: b"a", 24: b"b"})
    assert tables["kernels"]["name_id"].tolist() == [1, 1, 0, 2, 1]
    assert tables.strings == ("", "a", "b")


def test_more_names_than_the_pointer_cache_holds():
    pointers = {8 * number: b"kernel %d" % (number % 2000) for number in range(1, 3001)}
    tables = decode(NAMES, named(*pointers, *pointers), pointers=pointers)
    assert texts(tables, "kernels") == [name.decode() for name in pointers.values()] * 2
    assert len(tables.strings) == 2001


def test_a_name_is_copied_at_once_and_its_address_may_be_reused():
    decoder = SelectionDecoder(selection.parse(NAMES), Budget(1 << 20))
    memory = ctypes.create_string_buffer(16)
    for memory.value in (b"unloaded", b"loaded"):
        follow(decoder, ctypes.addressof(memory))
    memory.value = b"gone"
    assert take_names(decoder)[0] == ["unloaded", "loaded"]


def test_a_name_too_long_for_the_budget_drops_its_record_only():
    decoder = SelectionDecoder(selection.parse(NAMES), Budget(4096))
    names = [ctypes.create_string_buffer(text) for text in (b"x" * 5000, b"short")]
    follow(decoder, *map(ctypes.addressof, names))
    found, health = take_names(decoder)
    assert (found, health.dropped) == (["short"], 1)


def test_rows_outlive_their_decoder():
    rows = decode(NAMES, named(8, 16), pointers={8: b"a", 16: b"b"})["kernels"]
    gc.collect()
    assert rows["name_id"].tolist() == [1, 2]
