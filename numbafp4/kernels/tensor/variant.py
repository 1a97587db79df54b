"""What a tensor-core kernel is specialised for, besides its tile."""

from typing import NamedTuple

import numpy as np

from numbafp4.arithmetic.activations import SWIGLU
from numbafp4.device.ptx.mma import BF16, Multiply
from numbafp4.kernels.gemm.layout import ATOM_K, Codes


class Variant(NamedTuple):
    codes: Codes
    out_dtype: np.dtype
    paired: bool = True  # two channels of 16 bits share an aligned word
    activation: str | None = None
    types: Multiply = BF16  # the weights are `a`
    has_token_factors: bool = False
    factors_vary: bool = False  # along K, for either operand
    joins_factors: bool = False  # those vary, and a strip has just one, so its tokens' can include it

    @property
    def decodes(self) -> bool:
        """Whether weights become bfloat16. Otherwise the multiplies take codes."""
        return self.types == BF16

    @property
    def slabs_per_line(self) -> int:
        return 4 * self.types.depth // ATOM_K

    @property
    def zero(self) -> np.generic:
        """Of the sums' type."""
        return np.int32(0) if self.types.is_integer else np.float32(0)

    @property
    def line_bytes(self) -> int:
        """Of one strip's weights."""
        return self.slabs_per_line * self.codes.atom_bytes

    @property
    def joins_halves(self) -> bool:
        """Whether each channel in the first half of N has its partner in the second."""
        return self.activation == SWIGLU

    @property
    def parts(self) -> int:
        """The separate runs of the buffer that a line's weights come from."""
        return 2 if self.joins_halves else self.slabs_per_line

    @property
    def part_bytes(self) -> int:
        """Of one strip."""
        return self.line_bytes // self.parts

    @property
    def promotes(self) -> bool:
        """Whether each line's sums are added to float32 totals. FP8 multiplies keep only about 14 bits."""
        return self.factors_vary or not (self.decodes or self.types.scale or self.types.is_integer)

    @property
    def promotes_by_token(self) -> bool:
        return self.factors_vary and self.has_token_factors

    @property
    def promotes_by_channel(self) -> bool:
        return self.factors_vary and self.codes.has_fp32_scales

    @property
    def has_careful_loop(self) -> bool:
        return self.codes.may_have_special_values and self.decodes
