"""The kinds of CPU that the matrix products are laid out for, and which kind this machine is."""

from enum import Enum
from typing import NamedTuple

from numba.core.registry import cpu_target


class Dot(Enum):
    """An instruction that multiplies pairs of bfloat16, and adds both products to a float32."""

    X86 = "llvm.x86.avx512bf16.dpbf16ps.512"
    ARM = "llvm.aarch64.neon.bfdot.v4f32.v8bf16"
    PORTABLE = "two multiply-adds"  # Lets any CPU test the layouts and the arithmetic of the other two.


class Target(NamedTuple):
    lanes: int  # How many float32 one register holds.
    registers: int
    bfloat16_dot: Dot | None = None

    @property
    def block_size(self) -> int:
        """The tokens in a block of the KV cache. Their scores fill at least two registers."""
        return max(16, 2 * self.lanes)

    def portable(self) -> "Target":
        """The same layout and arithmetic, without instructions that only some CPUs have."""
        return self._replace(bfloat16_dot=self.bfloat16_dot and Dot.PORTABLE)


TARGETS = {
    "avx2": Target(lanes=8, registers=16),
    "avx512": Target(lanes=16, registers=32),
    "avx512-bf16": Target(lanes=16, registers=32, bfloat16_dot=Dot.X86),
    "neon": Target(lanes=4, registers=32),
    "neon-bf16": Target(lanes=4, registers=32, bfloat16_dot=Dot.ARM),
}

# LLVM does not report Arm's bfloat16 feature on Linux, so these CPUs are known by name.
_ARM_WITH_DOT = {"neoverse-v1", "neoverse-v2", "neoverse-v3", "neoverse-n2", "neoverse-n3", "grace"}


class Processor(NamedTuple):
    """A CPU in LLVM's terms."""

    triple: str
    name: str
    features: str

    @property
    def target(self) -> Target:
        if self._is_arm:
            return TARGETS["neon-bf16" if self.name in _ARM_WITH_DOT else "neon"]
        if not self._has("avx512f"):
            return TARGETS["avx2"]
        # AMD's dot product has twice the rate of its multiply-add, but Intel's has only half.
        is_amd = self._has("sse4a")
        return TARGETS["avx512-bf16" if is_amd and self._has("avx512bf16") else "avx512"]

    @property
    def converts_float16(self) -> bool:
        return self._is_arm or self._has("f16c")

    @property
    def _is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def _has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


HOST = Processor(*cpu_target.target_context.codegen().magic_tuple())
