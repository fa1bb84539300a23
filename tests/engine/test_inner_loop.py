"""The machine code of the inner loop, compiled for CPUs that this machine need not have."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from llvmlite import binding as llvm

from genq_engine.kernels.cpu import CpuKernels
from genq_engine.kernels.cpu.inner_loop import Layout
from genq_engine.kernels.cpu.targets import HOST, TARGETS, Processor
from genq_engine.kernels.cpu.tiles import compiled_tiles, optimised, tile_shapes, widest_panel

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
FMA_256, FMA_512, FMA_ARM = r"vfmadd\d+ps\s.*%ymm", r"vfmadd\d+ps\s.*%zmm", r"fmla\s"
# Each CPU with the features that decide its target, that target, and its instructions for bfloat16 and for the rest.
CPUS = {
    "Zen 3": (Processor(X86, "znver3", "+avx2,+sse4a"), "avx2", FMA_256, FMA_256),
    "Zen 5": (Processor(X86, "znver5", "+avx512f,+avx512bf16,+sse4a"), "avx512-bf16", r"vdpbf16ps\s.*%zmm", FMA_512),
    "Sapphire Rapids": (Processor(X86, "sapphirerapids", "+avx512f,+avx512bf16"), "avx512", FMA_512, FMA_512),
    "Neoverse N1": (Processor(ARM, "neoverse-n1", "+neon"), "neon", FMA_ARM, FMA_ARM),
    "Neoverse V2": (Processor(ARM, "neoverse-v2", "+neon"), "neon-bf16", r"bfdot\s", FMA_ARM),
}


def loop_of(assembly, function):
    """The instructions from a label to the branch that jumps back to it."""
    body = assembly[assembly.index(f"\n{function}:") :].split(".Lfunc_end")[0]
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t\S+\t(?:\w+, )?\1$", body, re.MULTILINE)
    ((_, loop),) = loops
    return loop


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("attention", [False, True], ids=["linear", "attention"])
@pytest.mark.parametrize("cpu", CPUS)
def test_each_tile_has_one_intended_instruction_for_each_product_and_never_spills(cpu, attention, dtype):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    processor, target_name, for_bfloat16, for_the_rest = CPUS[cpu]
    target = processor.target
    assert target == TARGETS[target_name]
    layout = Layout(target, dtype, target.block_size if attention else widest_panel(target))
    shapes = tile_shapes(layout, scattered=attention)
    module, machine = optimised(layout, shapes, processor)
    assembly = machine.emit_assembly(module)

    for shape in shapes:
        loop = loop_of(assembly, f"tile_{shape.rows}x{shape.panels}")
        sums = shape.rows * shape.panels * layout.panel_width // target.lanes
        products = re.findall(for_bfloat16 if dtype == torch.bfloat16 else for_the_rest, loop)
        assert len(products) == sums * (1 if layout.dot else layout.packing), loop
        assert not re.search(r"%rsp|\bsp\b", loop), loop
        assert bool(re.search("prefetch|prfm|prfum", loop)) == shape.prefetches


def test_a_full_tile_fills_three_quarters_of_the_registers():
    for target in TARGETS.values():
        assert 6 * widest_panel(target) // target.lanes == target.registers * 3 // 4


def test_threads_that_ask_for_new_tiles_at_once_get_the_same_machine_code():
    used_nowhere_else = Layout(TARGETS["avx2"], torch.float32, panel_width=8)
    with ThreadPoolExecutor(4) as threads:
        compiled = list(threads.map(compiled_tiles, [used_nowhere_else] * 4, [False] * 4))
    assert len({tiles.address for tiles in compiled}) == 1


@pytest.mark.skipif(not HOST.target.bfloat16_dot, reason="this CPU's kernels use no bfloat16 dot product")
def test_the_dot_product_agrees_with_its_portable_form():
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(200, 333, generator=generator).bfloat16(), torch.randn(13, 333, generator=generator)
    native, portable = (
        CpuKernels(torch.bfloat16, target).linear(weight, None)(x) for target in (HOST.target, HOST.target.portable())
    )
    tolerance = 0 if HOST.triple.startswith("x86") else 1e-4  # Arm's instruction rounds its sums to odd.
    torch.testing.assert_close(native, portable, atol=tolerance, rtol=0)
