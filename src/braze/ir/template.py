"""How braze's own kernel computes a matrix product."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from braze.errors import OptionError

SMALLEST_MATRIX_TILE = 16


@dataclass(frozen=True)
class Template:
    """braze's own kernel. A program covers `m` by `n` results, and `k` terms at a step.

    With `m` or `n` of 1 it is a matrix-vector kernel. Any other tile runs on a GPU's matrix units.
    A CPU takes the three as upper limits, and ignores what only a GPU has.
    """

    m: int
    n: int
    k: int
    _: KW_ONLY
    warps: int = 4
    stages: int = 3
    """Steps whose operands are in flight at once."""

    splits: int = 1
    """Programs that share the terms of one tile. A second kernel adds up their results."""

    tma: bool = False
    """Programs stay resident, and TMA moves the tiles of aligned tensors."""

    specialised: bool = False
    """With `tma` on Hopper, more warps load the tiles and run the epilogue while these multiply."""

    in_parts: bool = False
    """The matrix units multiply float32 factors, each as three bfloat16 that add up to it."""

    in_order: bool = False
    """Each sum takes its terms in the same order at all sizes, as `batch_invariant` needs."""

    realign: bool = False
    """First copy an operand whose rows do not start at multiples of 16 bytes. With
    `specialised`, also a float32 one that does not lie along K."""

    prologue: bool = True
    """Compute an operand in the kernel, where a pointwise kernel would have stored it."""

    epilogue: bool = True
    """Take in the kernel that reads the result."""

    def __post_init__(self) -> None:
        for name in ("m", "n", "k", "warps", "stages", "splits"):
            value, any_count = getattr(self, name), name in ("stages", "splits")
            if type(value) is not int or value < 1 or not (any_count or value.bit_count() == 1):
                wanted = "a positive integer" if any_count else "a power of two"
                raise OptionError(f"a Template's {name} must be {wanted}, not {value!r}")
        sides = [side for side in (self.m, self.n) if not self.is_vector]
        if min([self.k, *sides]) < SMALLEST_MATRIX_TILE:
            raise OptionError(
                f"a Template's m, n and k must be at least {SMALLEST_MATRIX_TILE}, but m or n may "
                f"be 1; these are {self.m}, {self.n} and {self.k}"
            )

    @property
    def is_vector(self) -> bool:
        """Whether it is a matrix-vector kernel."""
        return 1 in (self.m, self.n)
