"""Keeps a routine from being merged into its callers."""

from typing import Any

from genq_engine.kernels.cpu.simd import instruction, types


@instruction(types.void)
def never_inline(builder: Any) -> None:
    """Call this in a large routine that has many callers. A copy in each would take far longer to compile."""
    builder.function.attributes.add("noinline")
