"""The generated pages say what the package has."""

import re

from codegen import reference


def facts(page):
    """Each column's row and each enum value, with its heading."""
    return {
        (section.partition("\n")[0], fact)
        for section in page.split("\n### ")[1:]
        for fact in re.findall(r"^\| `.*|`\w+`=\d+", section, re.MULTILINE)
    }


def test_the_page_is_current():
    """Other headers than the page's may only add to it, or only lack some of it."""
    written, current = reference.PAGE.read_text(), reference.page()
    edition = tuple(map(int, re.search(r"CUPTI API (\d+), (\d+) fields", written).groups()))
    assert ("kernels", "| `start` | int64 | time | yes |") in facts(written)
    assert ("ActivityMemcpyKind", "`htod`=1") in facts(written)
    if edition == reference.edition():
        assert written == current, "Run `python -m codegen.reference`."
    else:
        older, newer = (written, current) if edition < reference.edition() else (current, written)
        assert not facts(older) - facts(newer), "Run `python -m codegen.reference`."


def test_the_page_of_faults_is_current():
    written = reference.FAULTS_PAGE.read_text()
    assert written == reference.faults_page(), "Run `python -m codegen.reference`."
