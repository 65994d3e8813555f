"""From a tiny header, written in CUPTI's style, to the model and the tables."""

import pytest

from codegen import abi, cache, parse, records
from codegen.model import Declaration
from codegen.options import BuildError
from tests.build import fakes

HEADER = """
#define PACKED_ALIGNMENT __attribute__((packed))
#define CUPTIAPI

typedef enum {
  CUPTI_ACTIVITY_KIND_INVALID = 0,
  // CUPTI_ACTIVITY_KIND_GONE = 1,
  CUPTI_ACTIVITY_KIND_KETTLE = 1 << 2, /* see http://example.org */
  CUPTI_ACTIVITY_KIND_TOASTER,
  CUPTI_ACTIVITY_KIND_COUNT,
  CUPTI_ACTIVITY_KIND_FORCE_INT = 0x7fffffff
} CUpti_ActivityKind;

typedef enum { CUPTI_SHAPE_1D = 1, CUPTI_SHAPE_2D = 2 } CUpti_Shape;

typedef enum {
  /** CUpti_ActivityKind kind; */
  KETTLE_FIELD_KIND = 0,
  /**
   * uint64_t start;
   * When it was switched on; in nanoseconds.
   */
  KETTLE_FIELD_START = 1,
  /** const char *label; */
  KETTLE_FIELD_LABEL = 2,
  /** int16_t wrongName[3]; */
  KETTLE_FIELD_WATER_LEVELS = 3,
  /** union lid; */
  KETTLE_FIELD_LID = 4,
  /** void *owner; */
  KETTLE_FIELD_OWNER = 5,
  /** CUnovelty novelty; */
  KETTLE_FIELD_NOVELTY = 6,
  /** Says nothing of its type. */
  KETTLE_FIELD_RIDDLE = 7,
  KETTLE_FIELD_MAX = 8
} CUpti_ActivityKettleFieldIds;

typedef struct PACKED_ALIGNMENT {
  CUpti_ActivityKind kind;
  uint64_t start;
} CUpti_ActivityKettle;

typedef struct PACKED_ALIGNMENT {
  CUpti_ActivityKind kind;
#ifdef CUPTILP64
  uint32_t pad;
#endif
  uint64_t start;
  const char *label;
  int16_t waterLevels[3];
  union {
    uint8_t open;
    struct { uint32_t angle; uint32_t hinges[2]; } ajar;
  } lid;
} CUpti_ActivityKettle2;

typedef void (CUPTIAPI *CUpti_Whistle)(uint8_t **buffer, size_t size);
CUptiResult CUPTIAPI cuptiBoil(const CUpti_ActivityKettle2 *kettle, CUpti_Whistle whistle);
CUptiResult CUPTIAPI cuptiRest(void);
"""


@pytest.fixture
def folder(bare_machine):
    folder = fakes.cupti(bare_machine / "include")
    fakes.write(folder / "cupti_activity.h", HEADER)
    return folder


@pytest.fixture
def tiny(folder):
    return parse.load(folder)


def test_enums_lose_their_prefix_and_end_markers(tiny):
    assert tiny.short_names("CUpti_ActivityKind") == {"INVALID": 0, "KETTLE": 4, "TOASTER": 5}
    assert tiny.short_names("CUpti_Shape") == {"SHAPE_1D": 1, "SHAPE_2D": 2}


def test_packed_structs_keep_every_member(tiny):
    members = dict(tiny.members("CUpti_ActivityKettle2"))
    assert " ".join(members) == (
        "kind pad start label waterLevels lid lid.open lid.ajar lid.ajar.angle lid.ajar.hinges"
    )
    assert members["label"].spelling == "const char*"
    assert (tiny.size(members["waterLevels"]), tiny.size(members["lid"])) == (6, 12)


def test_functions_and_callbacks(tiny):
    assert abi.signature(tiny.functions["cuptiBoil"]) == (
        "const CUpti_ActivityKettle2* kettle, CUpti_Whistle whistle"
    )
    assert tiny.functions["cuptiRest"] == ()
    result, *parameters = tiny.callbacks["CUpti_Whistle"]
    assert result == Declaration("", "void")
    assert abi.signature(parameters) == "uint8_t** buffer, size_t size"


def test_columns_are_named_by_the_enumerator_and_typed_by_its_comment(tiny):
    [family] = records.families(tiny)
    assert (family.table, family.kinds) == ("kettle", ("KETTLE",))
    assert [(c.name, c.format, c.meaning, c.read) for c in family.columns] == [
        ("kind", "<u4", "CUpti_ActivityKind", "copy"),
        ("start", "<i8", "time", "copy"),
        ("label_id", "<u4", "string", "string"),
        ("water_levels", "(3,)<i2", "", "signed"),
        ("lid", "(12,)u1", "", "copy"),
    ]


def test_a_field_that_is_not_understood_keeps_its_id_and_gets_no_column(tiny):
    [family] = records.families(tiny)
    without = family.fields.keys() - {column.field for column in family.columns}
    assert {name: family.fields[name] for name in without} == {
        "OWNER": 5,
        "NOVELTY": 6,
        "RIDDLE": 7,
    }


def test_each_classic_struct_has_its_own_fields(tiny):
    [family] = records.families(tiny)
    old = [(0, "kind", 0), (1, "start", 0)]
    assert family.classic == {
        "CUpti_ActivityKettle": old,
        "CUpti_ActivityKettle2": [*old, (2, "label", 0), (3, "waterLevels", 0), (4, "lid", 0)],
    }


def test_a_missing_function_is_named(tiny):
    with pytest.raises(BuildError, match=r"do not declare .*cuptiSubscribe_v2"):
        abi.functions(tiny)


def refuse(header):
    raise AssertionError(f"{header.name} was parsed again")


def test_the_cache_goes_by_content(folder, tiny, monkeypatch):
    moved = folder.rename(folder.with_name("moved"))
    with monkeypatch.context() as patch:
        patch.setattr(parse, "parse", refuse)
        assert parse.load(moved) == tiny

    fakes.write(moved / "cupti_result.h", "typedef enum { CUPTI_FINE = 3 } CUptiResult;")
    assert parse.load(moved).enums["CUptiResult"] == {"CUPTI_FINE": 3}
    assert [path.suffix for path in cache.FOLDER.iterdir()] == [".pickle"] * 2
