import io
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import strategies as st
from matplotlib import pyplot

import cuda_monitor as cm
from cuda_monitor.display import cells, text
from cuda_monitor.tables import Tables, schema
from tests.analysis.strategies import holds_for
from tests.synthetic import MS, T0, US, Builder

ADD = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>,"
    " std::array<char*, 3ul> >(int, at::native::CUDAFunctor_add<float>, std::array<char*, 3ul>)"
)
AWKWARD = ["<script>alert(1)</script>", "[bold]x[/oops]", "\x1b[2J\n", r"$\nope{$", "y" * 65536]


@pytest.fixture(autouse=True)
def headless():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def named(names):
    b = Builder(thread_names={100: names[-1]})
    for n, name in enumerate(names):
        b.scope(name, n * MS, (n + 1) * MS)
        b.kernel(name, n * MS, (n + 1) * MS, launch=n * MS, grid_x=1)
    return b.trace()


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (ADD, "vectorized_elementwise_kernel<CUDAFunctor_add>"),
        (f"void a::(anonymous namespace)::norm<float, 2>({'float*, ' * 9}int)", "norm<float, 2>"),
        (f"void outer<{'long, ' * 20}int>(int)", f"outer<{'long, ' * 5}lon…ng, {'long, ' * 2}int>"),
        (f"{'x' * 60} (eval)", f"{'x' * 39}…{'x' * 13} (eval)"),
        (ADD[:-30], "vectorized_elementwise_kernel<CUDAFunctor_add>"),
        ("add(int)", "add(int)"),
        ("x" * 99 + "y", f"{'x' * 39}…{'x' * 19}y"),
    ],
)
def test_names_are_shortened_to_what_tells_them_apart(name, short):
    assert cells.short_name(name) == short


def test_what_a_kernel_computes_is_the_last_to_go():
    assert cells.short_name(ADD, 32) == "vectorized_ele…<CUDAFunctor_add>"


@holds_for(st.text() | st.text("<>():, av"), st.integers(1, 30))
def test_any_short_name_is_printable_and_fits(name, width):
    short = cells.short_name(name, width)
    assert short.isprintable()
    assert len(short) <= width


@pytest.mark.parametrize(
    ("column", "value", "expected"),
    [
        ("total_ns", 999, "999 ns"),
        ("total_ns", 999_600, "1.00 ms"),
        ("total_ns", 7200 * 10**9, "7,200 s"),
        ("delta_ns", 12_340, "+12.3 µs"),
        ("mean_ns", float("nan"), "-"),
        ("peak_bytes", 2**24, "16.8 MB"),
        ("bytes_per_s", 25e9, "25.0 GB/s"),
        ("busy_fraction", 0.5, "50.0%"),
        ("count", 12345, "12,345"),
        ("stream_id", 12345, "12345"),
        ("start", T0 + 1500, "22:13:20.000001"),
    ],
)
def test_cells_carry_their_units(column, value, expected):
    assert cells.cell(column, np.array(value)[()]) == expected


@pytest.mark.parametrize("width", [60, 80, 200])
def test_text_fits_the_terminal_and_keeps_numbers_whole(width):
    lines = text.render(named([ADD, *AWKWARD]).summary(), width=width).splitlines()
    assert len(lines) == 2 + 6
    assert all(len(line) <= width and line.isprintable() for line in lines)
    assert all(line.endswith("1.00 ms") for line in lines[2:])
    assert "[bold]x[/oops]" in lines[4]


def test_numbers_give_way_to_readable_names():
    narrow = text.render(named([ADD]).summary(), width=80)
    assert "vectorized_elementwise_kernel<CUDAFunctor_add>" in narrow
    assert narrow.split()[:5] == ["name", "count", "total", "mean", "p99"]
    assert "min" in text.render(named(["short"]).summary(), width=80)


@pytest.mark.parametrize(("width", "blocks"), [(80, 1), (50, 2)])
def test_columns_that_do_not_fit_go_on_below(width, blocks):
    shown = text.render(named(["k"]).utilization(), width=width)
    assert (shown.count("device"), shown.count("1.00 ms"), shown.count("…")) == (blocks, 3, 0)


def test_a_table_that_goes_on_below_keeps_its_names():
    name = "a_kernel_with_a_name_of_some_length"
    b = Builder()
    b.scope(name, 0, 3 * MS)
    b.kernel("first", 0, MS, launch=0)
    b.kernel(name, 2 * MS, 3 * MS, launch=2 * MS)
    assert text.render(b.trace().idle_gaps(), width=80).count(name) == 2


def test_a_long_table_says_what_it_leaves_out():
    summary = named([f"k{n}" for n in range(60)]).summary()
    assert str(summary).endswith("and 40 more rows")
    assert "and 10 more rows" in summary._repr_html_()
    assert "more rows" not in str(summary[:5])
    assert type(summary["count"]) is np.ndarray


def test_html_holds_full_names_as_text():
    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)

        def handle_data(self, data):
            texts.add(data)

    tags, texts, trace = set(), set(), named([AWKWARD[0], ADD])
    assert len(trace.advice())
    Reader().feed(trace._repr_html_() + trace.advice()._repr_html_())
    assert "script" not in tags
    assert {AWKWARD[0], ADD, cells.short_name(ADD)} <= texts


def test_the_plot_has_a_lane_for_scopes_and_for_each_stream():
    b = Builder(thread_names={100: "main"})
    b.scope("step", 0, 40 * US)
    b.scope("forward", 0, 20 * US)
    b.kernel("gemm", 10 * US, 60 * US, launch=1)
    b.memcpy(20 * US, 90 * US, stream_id=3)
    b.add("counters", start=0, end=US, sm_activity=0.5)
    ax = b.trace().plot()
    lanes = ["GPU 0 stream 3", "GPU 0 stream 7", "GPU 0 scopes", "", "main scopes", ""]
    assert [label.get_text() for label in ax.get_yticklabels()] == lanes
    places = {(label.get_text(), label.get_position()) for label in ax.texts}
    assert {("forward", (10, 5)), ("forward", (35, 3)), ("gemm", (35, 1))} <= places
    assert [panel.get_xlabel() for panel in ax.figure.axes] == ["", "time (µs)"]


def test_names_in_a_plot_are_not_read_as_maths():
    ax = named([*AWKWARD, AWKWARD[3]]).plot()
    ax.figure.savefig(io.BytesIO())
    assert AWKWARD[3] in [label.get_text() for label in ax.texts]


def test_a_large_plot_draws_few_bars_and_zooms_to_single_kernels():
    kernels = np.zeros(200_000, schema.dtype("kernels"))
    kernels["start"] = T0 + np.arange(len(kernels)) * 10 * US
    kernels["end"] = kernels["start"] + 4 * US
    ax = cm.Trace(Tables({"kernels": kernels})).plot(pyplot.subplots()[1])

    def bars():
        return [path.get_extents().width for bars in ax.collections for path in bars.get_paths()]

    assert 1000 < len(bars()) < 2000
    ax.set_xlim(1 - 1e-6, 1 + 99e-6)
    assert bars() == pytest.approx([4e-6] * 10)


def test_an_empty_plot_says_so():
    assert "no GPU work" in cm.Trace(Tables()).plot().texts[0].get_text()
