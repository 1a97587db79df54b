"""What a tensor-core kernel is specialised for, besides its tile."""

from typing import NamedTuple

import numpy as np

from numbafp4.arithmetic.activations import SWIGLU
from numbafp4.formats import ElementFormat
from numbafp4.kernels.slabs import Codes

LINE_BYTES = 128
# Of K under a float32 scale, unless it covers all of K.
FACTOR_SPAN = 128


class Variant(NamedTuple):
    codes: Codes
    out_dtype: np.dtype
    paired: bool = True  # two channels of 16 bits share an aligned word
    activation: str | None = None
    fp8: ElementFormat | None = None  # of `x`, if both operands are multiplied as FP8
    has_token_factors: bool = False
    factors_vary: bool = False  # along K, for either operand
    joins_factors: bool = False  # those vary, and a strip has just one, so its tokens' can include it

    @property
    def slabs_per_line(self) -> int:
        return 2 if self.fp8 else 1

    @property
    def line_bytes(self) -> int:
        """Of one strip's weights."""
        return self.slabs_per_line * self.codes.slab_bytes

    @property
    def joins_halves(self) -> bool:
        """Whether each channel in the first half of N has its partner in the second."""
        return self.activation == SWIGLU

    @property
    def parts(self) -> int:
        """The separate runs of the buffer that a line's weights come from."""
        return 2 if self.fp8 or self.joins_halves else 1

    @property
    def part_bytes(self) -> int:
        """Of one strip."""
        return self.line_bytes // self.parts

    @property
    def promotes(self) -> bool:
        """Whether each line's sums are added to float32 totals. FP8 multiplies keep only about 14 bits."""
        return self.factors_vary or self.fp8 is not None

    @property
    def promotes_by_token(self) -> bool:
        return self.factors_vary and self.has_token_factors

    @property
    def promotes_by_channel(self) -> bool:
        return self.factors_vary and self.codes.has_factors

    @property
    def has_careful_loop(self) -> bool:
        return self.codes.may_be_unusual and not self.fp8

    @property
    def operand_types(self) -> tuple[str, str]:
        """Of the weights and of `x`, as PTX spells them."""
        return (self.codes.element.name, self.fp8.name) if self.fp8 else ("bf16", "bf16")
