"""FLOPs, bytes and shares of the peak, against arithmetic and against PyTorch's own counter."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cuda_monitor as cm
from cuda_monitor.analysis.roofline.families import FAMILIES
from cuda_monitor.analysis.roofline.flop_count import count_flops, flop_utilization
from cuda_monitor.display.report.trace import of_trace
from cuda_monitor.tables import Device
from cuda_monitor.tables.operator_settings import SETTINGS
from tests.synthetic import MAIN, T0
from tests.synthetic_origins import OriginBuilder

H100 = Device(0, "NVIDIA H100 80GB HBM3", 132, 80 << 30, "9.0")
MS = 1_000_000
SQUARES = "bfloat16[4096, 4096], bfloat16[4096, 4096]"
PRODUCT = 2 * 4096**3


class Program(OriginBuilder):
    """Operators that run one after another."""

    def __init__(self, device=H100):
        super().__init__(devices=(device,))
        self.now = 0

    def run(self, operator, inputs, *kernels, each=MS, module="layer"):
        name, began = f"aten::{operator}", self.now
        origin = self.origin("/src/net.py:1:forward", module=module, operator=name, inputs=inputs)
        for kernel in kernels or ["kernel"]:
            self.kernel(
                kernel, self.now + 5, self.now + 5 + each, launch=self.now + 1, origin=origin
            )
            self.now += each + 10
        span = {"start": began, "end": self.now - 1, "thread_id": MAIN}
        self.add("operators", name_id=name, inputs_id=inputs, **span)
        return self

    def row(self):
        (row,) = self.trace().roofline()
        return row

    def sentence(self, span=MS, steps=1):
        tables = self.tables()
        return flop_utilization(count_flops(tables), tables, span, steps)


def text(*tensors):
    return ", ".join(f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors)


def counted_by_torch(function, *arguments):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        result = function(*arguments)
    return counter.get_total_flops(), result


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def test_a_large_matmul_is_bound_by_compute():
    row = Program().run("mm", SQUARES, each=200_000).run("mm", SQUARES, each=200_000).row()
    assert (row.calls, row.flops, row.bytes) == (2, 2 * PRODUCT, 2 * 3 * 2 * 4096**2)
    assert (row.family, row.precision, row.bound) == ("matmul", "bfloat16", "compute")
    assert row.peak_fraction == pytest.approx(PRODUCT / 200e-6 / 989e12)


def test_an_add_is_bound_by_memory_and_a_tiny_one_by_latency():
    row = Program().run("add", SQUARES, each=40_000).row()
    assert (row.bound, row.peak_fraction) == ("memory", pytest.approx(6 * 4096**2 / 40e-6 / 3350e9))
    assert Program().run("add", "float32[8], float32[8]", each=2_000).row().bound == "latency"


@pytest.mark.parametrize(
    ("operator", "inputs", "flops", "moved"),
    [
        ("addmm", "float32[5], float32[2, 3], float32[3, 5]", 60, 4 * (5 + 6 + 15 + 10)),
        ("mm", "float32[2, 3], float32[3, 5], float32[2, 5]", 60, 4 * (6 + 15 + 10)),
        ("bmm", "float16[7, 2, 3], float16[7, 3, 5]", 420, 14 * (6 + 15 + 10)),
        ("mv", "float32[2, 3], float32[3]", 12, 4 * (6 + 3 + 2)),
        ("dot", "complex64[3], complex64[3]", 24, 8 * 7),
        ("_int_mm", "int8[2, 3], int8[3, 5]", 60, 6 + 15 + 40),
        ("mul", "bfloat16[4, 10], float32[1, 10]", 40, 80 + 40 + 160),
        ("mul", "bfloat16[10], float64[]", 10, 20 + 8 + 20),
        ("mul", "int8[10], float64[]", 10, 10 + 8 + 40),
        ("add_", "bfloat16[10], float32[10]", 10, 20 + 40 + 20),
        ("add", "float32[10], float32[10], float32[0]", 10, 120),
        ("gt", "float32[10], float32[10]", 10, 90),
        ("where", "bool[10], bfloat16[], bfloat16[]", 10, 10 + 4 + 20),
        ("copy_", "float32[10], bfloat16[10]", 0, 60),
        ("fill_", "float32[10]", 0, 40),
        ("cat", "bfloat16[10] in 2 tensors", 0, 40),
        ("_foreach_lerp_", "float32[10] in 3 tensors, float32[10] in 3 tensors", 10, 120),
        ("_fused_adamw_", ", ".join(["float32[10] in 3 tensors"] * 4), 10, 280),
        ("sum", "float32[4, 10]", 40, 160),
        ("native_layer_norm", "float32[4, 10], float32[10]", 40, 320),
        ("_softmax_backward_data", "float32[4, 10], float32[4, 10]", 40, 480),
    ],
)
def test_formulas(operator, inputs, flops, moved):
    row = Program().run(operator, inputs).row()
    assert (row.flops, row.bytes) == (flops, moved)


@pytest.mark.parametrize(
    ("kernel", "precision"),
    [("cutlass_80_simt_sgemm_256x128", "float32"), ("sm90_xmma_gemm_f32f32_tf32f32", "tf32")],
)
def test_the_kernel_decides_between_float32_and_tf32(kernel, precision):
    program = Program().run("mm", SQUARES.replace("bfloat16", "float32"), kernel, each=4 * MS)
    assert program.row().precision == precision


def test_a_call_with_several_kernels_counts_once():
    program = Program().run("mm", SQUARES, "gemm", "gemm_tail", "splitKreduce_kernel")
    assert (program.row().calls, program.row().flops, program.row().total_ns) == (
        1,
        PRODUCT,
        3 * MS,
    )
    (row,) = program.trace().select(name="splitK").roofline()
    assert (row.calls, row.note) == (0, "no main kernel")
    assert math.isnan(row.flops)


def test_lists_without_sizes_or_without_calls_are_not_guessed():
    for inputs in ("float32[]", "tensor[4, 5], tensor[5], float32[]"):
        assert "not recorded" in Program().run("_foreach_mul_", inputs).row().note
    b = Program()
    origin = b.origin(operator="aten::_foreach_neg_", inputs="float32[9000] in 1,000 tensors")
    b.kernel("chunk", 10, 20, launch=1, origin=origin, graph_id=1, graph_node_id=1)
    b.add("graph_nodes", graph_node_id=1, since=0, origin_id=origin)
    assert "in a graph" in b.row().note


def test_replayed_nodes_are_counted_by_their_main_kernels():
    b = Program()
    matmul = b.origin(operator="aten::mm", inputs=SQUARES)
    norm = b.origin(operator="aten::native_layer_norm_backward", inputs=SQUARES)
    nodes = [("gemm_nn", matmul), ("splitKreduce", matmul), ("gemm_nt", matmul)]
    nodes += [("grad_input", norm), ("gamma_beta", norm)]
    for node, (_, origin) in enumerate(nodes, 1):
        b.add("graph_nodes", graph_node_id=node, since=0, origin_id=origin)
    for start in range(0, 30 * MS, 10 * MS):
        launch = b.call("cudaGraphLaunch", start, start + 1)
        for node, (name, _) in enumerate(nodes, 1):
            at = start + node * MS
            b.kernel(name, at, at + MS, correlation_id=launch, graph_id=1, graph_node_id=node)
    assert b.trace().roofline()[["family", "calls"]].tolist() == [
        ("matmul", 6),
        ("normalization", 3),
    ]


@pytest.mark.parametrize(
    "device",
    [Device(0, "NVIDIA H20", 78), Device(0, "NVIDIA H100 80GB HBM3 MIG 3g.40gb", 60), Device(1)],
)
def test_an_unknown_device_gets_rates_and_no_shares(device):
    program = Program(device).run("mm", SQUARES)
    assert (program.row().flops_per_s, program.row().bound) == (PRODUCT * 1e3, "")
    assert math.isnan(program.row().peak_fraction)
    assert program.sentence().endswith("137 GFLOP a step, or 137 TFLOP/s.")


def test_a_recorded_bandwidth_replaces_the_listed_one():
    program = Program().run("fill_", "int8[1000000000]")
    program.add("device", id=0, global_memory_bandwidth=2_000_000_000)
    assert program.row().peak_fraction == pytest.approx(0.5)


def test_attributes_give_an_unlisted_device_the_peaks_of_all_but_its_tensor_cores():
    device = Device(0, "RTX", 128, 0, "8.9", memory_bytes_per_s=10**12, clock_hz=2 * 10**9)
    assert Program(device).run("add", SQUARES).row().peak_fraction == 6 * 4096**2 / 1e9
    single = SQUARES.replace("bfloat16", "float32")
    plain = Program(device).run("mm", single, "sgemm", each=4 * MS).row()
    assert plain.peak_fraction == pytest.approx(PRODUCT / 4e-3 / (128 * 256 * 2e9))
    assert math.isnan(Program(device).run("mm", single, "gemm_tf32").row().peak_fraction)


def test_a_rate_above_the_peak_gives_no_share():
    cached = Program().run("add", SQUARES, each=10_000).row()
    assert cached.bound == "cache"
    too_fast = Program().run("mm", SQUARES, each=100_000)
    assert np.isnan([cached.peak_fraction, too_fast.row().peak_fraction]).all()
    assert too_fast.sentence() == ""


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("channels", "stride", "padding", "dilation"), [(8, 2, 1, 1), (6, 3, 0, 2)]
)
def test_convolutions_match_torch(torch, is_transposed, channels, stride, padding, dilation):
    source = torch.empty(2, 8, 17, 20, device="meta", requires_grad=True)
    sides = (8, channels) if is_transposed else (channels, 8)
    weight = torch.empty(*sides, 3, 3, device="meta", requires_grad=True)
    arguments = [stride] * 2, [padding] * 2, [dilation] * 2, is_transposed, [0, 0], 1
    forward, output = counted_by_torch(torch.convolution, source, weight, None, *arguments)
    backward, _ = counted_by_torch(output.sum().backward)
    operator, inputs = "cudnn_convolution" + "_transpose" * is_transposed, text(source, weight)

    names = "stride", "padding", "dilation", "output_padding"
    recorded = zip(names, (stride, padding, dilation, 0), strict=True)
    row = Program().run(operator, inputs + "".join(f", {k}={v, v}" for k, v in recorded)).row()
    assert (row.flops, row.bytes) == (
        forward,
        4 * (source.numel() + weight.numel() + output.numel()),
    )

    training = Program().run(operator, inputs)
    training.run("convolution_backward", text(output, source, weight), "dgrad", "wgrad")
    assert training.trace().roofline().flops.tolist() == [backward, forward]


def test_a_convolution_takes_no_stride_from_another_layer():
    inputs = "float32[2, 8, 16, 16], float32[4, 8, 3, 3]"
    program = Program().run("cudnn_convolution", inputs, module="frozen", each=2 * MS)
    program.run(
        "convolution_backward", f"float32[2, 4, 8, 8], {inputs}", "nchwToNhwc", "wgrad", each=9
    )
    frozen, backward = program.trace().roofline()
    assert math.isnan(frozen.flops)
    assert frozen.note == "stride and padding not recorded"
    assert backward.flops == 2 * (2 * 4 * 8 * 8) * (8 * 3 * 3)


def test_unnamed_gradients_are_not_guessed():
    inputs = "float32[2, 4, 8, 8], float32[2, 8, 8, 8], float32[4, 8, 1, 1]"
    assert math.isnan(Program().run("convolution_backward", inputs, "gemm", "gemm").row().flops)
    inputs += ", output_mask=(True, True, False)"
    assert Program().run("convolution_backward", inputs, "gemm", "gemm").row().flops == 4 * 512 * 8


def test_attention_matches_torch(torch):
    def empty(*sizes):
        return torch.empty(sizes, device="meta", dtype=torch.float16, requires_grad=True)

    tensors = empty(2, 3, 16, 8), empty(2, 3, 24, 8), empty(2, 3, 24, 32)
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    forward, (output, *_) = counted_by_torch(attend, *tensors, None, True)
    backward, _ = counted_by_torch(output.sum().backward)
    mask, sums = "float16[2, 1, 16, 24]", "float32[2, 3, 16, 1], int64[], int64[]"
    program = Program().run("_cudnn_attention_forward", f"{text(*tensors)}, {mask}", each=2 * MS)
    program.run("_cudnn_attention_backward", f"{text(output, *tensors, output)}, {sums}, {mask}")
    turned = text(*(each.transpose(1, 2) for each in tensors))
    program.run("_efficient_attention_forward", f"{turned}, custom_mask_type=0", each=9)
    assert program.trace().roofline().flops.tolist() == [forward, backward, forward]


def flash(flags):
    return f"void pytorch_flash::flash_fwd_kernel<Traits<64, false, false, Base<64> >, {flags}>(P)"


@pytest.mark.parametrize(
    ("operator", "more", "kernel", "pairs"),
    [
        ("flash", "", flash("true, false, false, false, true"), 4 * 6),
        ("flash", "", flash("false, true, false, false, true"), 3 + 4 + 5 + 6),
        ("flash", "", flash("false, false, true, false, true"), math.nan),
        ("flash", ", int32[3], int32[3]", flash("false, false, false, false, true"), math.nan),
        ("efficient", ", custom_mask_type=1", "fmha", 1 + 2 + 3 + 4),
        ("efficient", ", custom_mask_type=1, window_size=2", "fmha", math.nan),
        ("efficient", "", "fmha", math.nan),
    ],
)
def test_attention_counts_the_pairs_that_its_mask_leaves(operator, more, kernel, pairs):
    inputs = f"float16[1, 4, 1, 8], float16[1, 6, 1, 8], float16[1, 6, 1, 8]{more}"
    row = Program().run(f"_{operator}_attention_forward", inputs, kernel).row()
    assert row.flops == pytest.approx(pairs * 4 * 8, nan_ok=True)
    assert bool(row.note) == math.isnan(pairs)


def test_the_sentence_says_what_it_could_not_count():
    program = Program().run("mm", SQUARES).run("add", SQUARES)
    assert program.sentence(span=2 * MS) == (
        "Matmuls, convolutions and attention do 137 GFLOP a step, or 68.7 TFLOP/s: 6.9% of the"
        " bfloat16 peak."
    )
    program.run("_cudnn_attention_forward", ", ".join(["float16[1, 2, 4, 8]"] * 3))
    assert "do at least 137 GFLOP" in program.sentence()
    assert program.sentence().endswith("The FLOPs of 1.00 ms of them a step are not known.")
    assert sum("TFLOP/s" in line for line in of_trace(program.tables()).lines) == 1


def test_of_an_unknown_operator_only_the_kernels_that_may_multiply_are_uncounted():
    program = Program().run("house_made", SQUARES, "rms_norm", "gemm", "silu")
    assert "The FLOPs of 1.00 ms of them" in program.run("mm", SQUARES).sentence()


def test_mixed_precisions_stay_below_the_peak():
    program = Program().run("mm", SQUARES, each=200_000)
    program.run("mm", "float32[4097, 4096], float32[4096, 4096]", "sgemm", each=2_100_000)
    assert program.sentence(span=2_300_000).endswith("12.1% of the bfloat16 peak.")


def test_the_counts_of_parts_add_up():
    program = Program()
    for _ in range(3):
        program.run("mm", SQUARES, "gemm", "splitKreduce").run("_grouped_mm", SQUARES, "gemm")
    trace = program.trace()
    whole = program.sentence()
    assert "at least 412 GFLOP" in whole and "The FLOPs of 3.00 ms" in whole
    for cut in range(T0 + MS // 2, T0 + program.now, MS):
        parts = trace.select(end=cut), trace.select(start=cut)
        count = count_flops(parts[0]._tables) + count_flops(parts[1]._tables)
        assert flop_utilization(count, trace._tables, MS, 1) == whole


SIZES = st.lists(st.sampled_from([0, 1, 3, 64, 10**9]), max_size=5)
TENSORS = st.builds("{}{}".format, st.sampled_from(["float32", "int32", "bool", "tensor"]), SIZES)
ARGUMENTS = st.sampled_from(["stride=(0, 1)", "padding=(9, 9)", "dilation=()", "is_causal=x", "["])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(TENSORS | ARGUMENTS, min_size=1, max_size=7), st.sampled_from([0, 1, MS]))
def test_no_inputs_give_an_error_or_a_share_over_one(arguments, each):
    program = Program()
    for operator in FAMILIES:
        program.run(operator, ", ".join(arguments), each=each)
    rows = program.trace().roofline()
    assert len(rows) == len(FAMILIES)
    assert not ((rows.peak_fraction > 1) | (rows.flops < 0)).any()


def test_without_shapes_the_error_says_what_to_record():
    with pytest.raises(cm.UsageError, match="record_shapes=True"):
        Program().run("mm", "").trace().roofline()


def test_an_imported_profile_keeps_its_strides_and_shared_memory(tmp_path):
    def event(category, name, start, duration, arguments):
        span = {"ph": "X", "pid": 1, "tid": 1, "ts": start, "dur": duration}
        return {**span, "cat": category, "name": name, "args": arguments}

    shapes = {
        "Input Dims": [[2, 8, 16, 16], [4, 8, 3, 3], [], [], []],
        "Input type": ["float", "float", *["ScalarList"] * 3],
        "Concrete Inputs": ["", "", "[1, 1]", "[2, 2]", "[1, 1]"],
    }
    launch = {"correlation": 1, "device": 0, "stream": 7, "grid": [1, 1, 1], "block": [32, 1, 1]}
    events = [
        event("cpu_op", "aten::cudnn_convolution", 10, 10, shapes),
        event("cuda_runtime", "cudaLaunchKernel", 11, 1, {"correlation": 1}),
        event(
            "kernel", "fprop", 20, 5, {**launch, "registers per thread": 40, "shared memory": 96}
        ),
    ]
    (tmp_path / "t.json").write_text(json.dumps({"traceEvents": events}))
    cm.load(tmp_path / "t.json").export(tmp_path / "again.json")
    for trace in map(cm.load, tmp_path.glob("*.json")):
        (row,) = trace.roofline()
        assert row["name"].endswith("stride=(2, 2), padding=(1, 1), dilation=(1, 1)")
        assert row.flops == 2 * (2 * 4 * 8 * 8) * (8 * 3 * 3)
        assert trace.occupancy()[["registers", "shared_bytes"]].tolist() == [(40, 96)]


def test_the_positions_of_settings_are_those_of_torch(torch):
    for operator, positions in SETTINGS.items():
        arguments = getattr(torch.ops.aten, operator[6:]).default._schema.arguments
        assert [arguments[position].name for position in positions.values()] == list(positions)
        assert len(arguments) >= 7 and len(operator) >= 20, "recording would pass over it"


@pytest.mark.parametrize(("device", "roofs"), [(H100, 2), (Device(0, "$x^$"), 0)])
def test_the_plot_has_a_disc_for_each_row_under_its_roof(device, roofs):
    ax = pytest.importorskip("matplotlib.figure").Figure().subplots()
    Program(device).run("mm", SQUARES).run("add", SQUARES).trace().plot_roofline(ax)
    ax.figure.draw_without_rendering()
    places = np.vstack([each.get_offsets().data for each in ax.collections])
    assert places == pytest.approx(np.array([[4096 / 3, PRODUCT / 1e9], [1 / 6, 4096**2 / 1e9]]))
    assert len(ax.lines) == roofs
