"""The HTML report: its data, and the page itself in headless Chromium."""

import shutil
from itertools import takewhile

import numpy as np
import pytest

from cuda_monitor import formats
from cuda_monitor.display.report import timeline
from cuda_monitor.tables import Strings, Tables, schema
from tests.cli.support import HOSTILE_NAMES, save_job, simulate, steps
from tests.synthetic import MS, T0, Builder

GUTTER, AXIS, LANE = 200, 24, 20
COLOURED_PIXELS = """async () => {
  await new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)));
  const canvas = document.getElementById("lanes");
  const { data } = canvas.getContext("2d").getImageData(200, 24, canvas.width - 200, canvas.height);
  let count = 0;
  for (let i = 0; i < data.length; i += 4) {
    count += data[i + 3] > 100 && Math.abs(data[i] - data[i + 2]) > 30;
  }
  return count;
}"""


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    # No name resolves, so neither the page nor the browser can reach a network.
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=offline)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and fails the test if the page logs an error or fetches anything."""
    page = browser.new_page(viewport={"width": 1200, "height": 1000})
    trouble = []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: message.type == "error" and trouble.append(message))
    page.on("request", lambda r: r.url.startswith(("file:", "blob:")) or trouble.append(r))
    path = tmp_path / "report.html"

    def open_report(tables=None):
        if tables is not None:
            formats.export(tables, path)
        page.goto(path.as_uri())
        if tables is not None:
            page.get_by_text("Scroll to zoom").wait_for()
        return page

    yield open_report
    page.close()
    assert not trouble


def hover(page, lane, fraction):
    """The tooltip at some fraction of a lane's width."""
    canvas = page.locator("#lanes")
    x = GUTTER + fraction * (canvas.bounding_box()["width"] - GUTTER)
    canvas.hover(position={"x": x, "y": AXIS + (lane + 0.5) * LANE})
    return page.text_content("#tooltip")


@pytest.fixture(scope="module")
def million():
    """A million short kernels with random lengths and names, and one long one in the middle."""
    random = np.random.default_rng(0)
    kernels = np.zeros(1_000_000, schema.dtype("kernels"))
    lengths = random.integers(1_000, 20_000, len(kernels))
    kernels["name_id"] = random.integers(2, 5_002, len(kernels))
    lengths[500_000], kernels["name_id"][500_000] = 100 * MS, 1
    kernels["end"] = T0 + np.cumsum(lengths + random.integers(0, 5_000, len(kernels)))
    kernels["start"] = kernels["end"] - lengths
    names = Strings(["", "outlier", *(f"kernel{number}" for number in range(5_000))])
    return Tables({"kernels": kernels}, names)


def test_a_small_trace_is_exact_and_scopes_stack_by_depth():
    builder = Builder()
    builder.scope("outer", 0, 100)
    builder.scope("inner", 0, 40)
    builder.scope("inner", 40, 60)
    builder.kernel("first", 10, 30, stream_id=1)
    builder.kernel("overlapping", 25, 50, stream_id=1)
    builder.memset(5, 6, stream_id=2)
    data = timeline.timeline(builder.tables())
    lanes = [
        (lane["label"], [data["names"][n][1] for n in lane["name"]], lane["step"], lane["length"])
        for lane in data["lanes"]
    ]
    assert lanes == [
        ("GPU 0 stream 1", ["first", "overlapping"], [10, 15], [20, 25]),
        ("GPU 0 stream 2", ["memset"], [5], [1]),
        ("thread 100 scopes", ["outer"], [0], [100]),
        ("thread 100 scopes", ["inner", "inner"], [0, 40], [40, 20]),
    ]


def test_merging_loses_no_kernel_and_no_time(million):
    (lane,) = timeline.timeline(million)["lanes"]
    kernels = million["kernels"]
    assert len(lane["count"]) <= timeline.MAX_MARKS
    assert sum(lane["count"]) == len(kernels)
    assert sum(lane["length"]) - sum(lane["idle"]) == (kernels["end"] - kernels["start"]).sum()


def test_lanes_are_bounded():
    builder = Builder()
    for stream in range(500):
        builder.kernel("work", 0, 1 + stream, stream_id=stream)
    data = timeline.timeline(builder.tables())
    assert (len(data["lanes"]), data["hiddenLanes"]) == (timeline.MAX_LANES, 380)
    assert data["lanes"][-1]["label"] == "GPU 0 stream 499"


def test_zooming_panning_and_searching(show):
    page = show(steps(count=50))
    assert page.locator("h2").all_inner_texts()[:2] == ["Advice", "Timeline"]
    assert "gemm" in page.inner_text("#kernels")
    assert hover(page, 0, 0.505).endswith("\ngemm")
    assert hover(page, 0, 0.515).endswith("\nrelu")
    assert hover(page, 2, 0.515).endswith("\nstep")

    everything = page.evaluate(COLOURED_PIXELS)
    page.fill("#search", "GEMM")
    assert 0 < page.evaluate(COLOURED_PIXELS) < everything / 2

    whole = page.text_content("#view")
    page.click("#zoom-in")
    assert page.text_content("#view").startswith("25.0 ms to 75.0 ms")
    page.press("#lanes", "ArrowRight")
    assert page.text_content("#view").startswith("35.0 ms to 85.0 ms")
    hover(page, 0, 0.5)
    page.mouse.down()
    hover(page, 0, 0.9)
    page.mouse.up()
    assert page.text_content("#view").startswith("15.0 ms to 65.0 ms")
    page.mouse.wheel(0, -200)
    page.get_by_text("(25.0 ms)").wait_for()
    page.dblclick("#lanes")
    assert page.text_content("#view") == whole


def test_hostile_names_stay_text(show):
    builder = Builder(host=HOSTILE_NAMES[0], thread_names={100: HOSTILE_NAMES[1]})
    for index, name in enumerate(HOSTILE_NAMES):
        builder.scope(name, index * MS, (index + 1) * MS)
        builder.kernel(name, index * MS + 2, (index + 1) * MS, launch=index * MS + 1)
    page = show(builder.tables())
    for index, name in enumerate(HOSTILE_NAMES):
        start = "".join(takewhile(str.isprintable, name[:100]))
        assert start in hover(page, 0, (index + 0.5) / len(HOSTILE_NAMES))
        assert start in page.text_content("#kernels")
    assert HOSTILE_NAMES[0] in page.inner_text("header")
    assert page.evaluate("[window.hacked, document.images.length, document.scripts.length]") == [
        None,
        0,
        2,
    ]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_million_kernels_make_a_small_page_that_keeps_the_outlier(show, million, tmp_path):
    page = show(million)
    assert (tmp_path / "report.html").stat().st_size < 4 << 20
    assert page.evaluate(COLOURED_PIXELS) > 0
    assert hover(page, 0, 0.5).startswith("100 ms from")
    assert hover(page, 0, 0.5).endswith("\noutlier")
    assert "merged" in page.text_content("#timeline-note")


def test_a_job_page_names_the_straggler(show, cli, tmp_path):
    save_job(tmp_path / "job", simulate(2, nccl=False, host={1: 9 * MS}))
    assert cli("report", "job", "--workers", 1, "-o", "report.html").code == 0
    page = show()
    assert "rank 1 is late to launch" in page.inner_text("header")
    assert page.locator("#ranks tbody tr").count() == 2
