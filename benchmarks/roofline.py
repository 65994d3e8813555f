"""Check the roofline's FLOPs and the occupancy against independent references.

python benchmarks/roofline.py flops TRACE [--vocabulary N] [--layers N]
    compares a step of a recorded Llama (hidden size 768, batches of 8 by 1,024 tokens) with
    torch.utils.flop_counter. It needs transformers, and no GPU.
python benchmarks/roofline.py occupancy CUDA_INCLUDE_FOLDER
    compares random launches with the CUDA toolkit's cuda_occupancy.h. It needs a C++ compiler.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import cuda_monitor as cm
from cuda_monitor.analysis.multiprocessors import LIMITS, WARP, blocks_that_fit
from cuda_monitor.analysis.roofline.cost import MATRIX_FAMILIES

LAUNCHES = 20_000
CALCULATOR = r"""
#include <cstdio>
#include <cuda_occupancy.h>
int main() {
    cudaOccDeviceProp device;
    cudaOccFuncAttributes kernel;
    cudaOccDeviceState state;
    int threads;
    size_t shared;
    device.maxThreadsPerBlock = kernel.maxThreadsPerBlock = 1024;
    device.regsPerBlock = device.regsPerMultiprocessor = 65536;
    device.warpSize = 32, device.numSms = 1, device.sharedMemPerBlock = 49152;
    kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
    while (scanf("%d.%d %d %zu %d %d %zu", &device.computeMajor, &device.computeMinor,
                 &device.maxThreadsPerMultiprocessor, &device.sharedMemPerMultiprocessor,
                 &threads, &kernel.numRegs, &shared) == 7) {
        device.reservedSharedMemPerBlock = device.computeMajor >= 8 ? 1024 : 0;
        device.sharedMemPerBlockOptin =
            device.sharedMemPerMultiprocessor - device.reservedSharedMemPerBlock;
        kernel.maxDynamicSharedSizeBytes = shared;
        cudaOccResult result;
        int error = cudaOccMaxActiveBlocksPerMultiprocessor(
            &result, &device, &kernel, &state, threads, shared);
        printf("%d\n", error ? -1 : result.activeBlocksPerMultiprocessor);
    }
}
"""


def flops(options: argparse.Namespace) -> bool:
    import torch
    from torch._subclasses import FakeTensorMode
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import LlamaConfig, LlamaForCausalLM

    def fused(query, key, value, attn_mask=None, **_):
        """The counter knows the GPU's fused attention, but not the CPU's."""
        operator = torch.ops.aten._scaled_dot_product_efficient_attention
        return operator(query, key, value, None, True)[0]

    torch.nn.functional.scaled_dot_product_attention = fused
    config = LlamaConfig(
        vocab_size=options.vocabulary, hidden_size=768, intermediate_size=2048,
        num_hidden_layers=options.layers, num_attention_heads=12, use_cache=False,
    )  # fmt: skip
    with FakeTensorMode():
        model = LlamaForCausalLM(config)
        ids = torch.zeros(8, 1024, dtype=torch.int64)
        mask = torch.ones(8, 1, 1024, 1024, dtype=torch.bool)
        with FlopCounterMode(display=False) as counter:
            model(input_ids=ids, labels=ids, attention_mask=mask).loss.backward()

    trace = cm.load(options.trace)
    rows, steps = trace.steady().roofline(), int(trace.steps().steady.sum())
    ours = np.nansum(rows.flops[np.isin(rows.family, MATRIX_FAMILIES)]) / steps
    print(f"flop_counter {counter.get_total_flops():,}, roofline {ours:,.0f} a step")
    print(f"the largest share is {np.nanmax(rows.peak_fraction):.1%}")
    return ours == counter.get_total_flops()


def occupancy(options: argparse.Namespace) -> bool:
    random, wrong = np.random.default_rng(0), 0
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "calculator")
        build = ["c++", "-xc++", "-", "-I", options.include, "-o", program]
        subprocess.run(build, input=CALCULATOR, text=True, check=True)
        for capability, limits in LIMITS.items():
            threads = (1024 ** random.random(LAUNCHES)).astype(int) + 1
            registers = random.integers(8, 256, LAUNCHES)
            shared = ((limits.shared_kib * 1024) ** random.random(LAUNCHES)).astype(int) - 1
            device = f"{capability} {limits.warps * WARP} {limits.shared_kib * 1024}"
            launches = zip(threads, registers, shared, strict=True)
            lines = "".join(f"{device} {t} {r} {s}\n" for t, r, s in launches)
            theirs = np.array(subprocess.check_output(program, input=lines, text=True).split(), int)
            ours = blocks_that_fit(limits, -(-threads // WARP), registers, shared).min(axis=0)
            wrong += (differing := int((ours != theirs).sum()))
            print(f"{capability}: {differing} of {LAUNCHES:,} launches differ")
    return not wrong


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("flops")
    command.add_argument("trace")
    command.add_argument("--vocabulary", type=int, default=50257)
    command.add_argument("--layers", type=int, default=8)
    command.set_defaults(check=flops)
    command = commands.add_parser("occupancy")
    command.add_argument("include")
    command.set_defaults(check=occupancy)
    arguments = parser.parse_args()
    sys.exit(not arguments.check(arguments))
