"""The digits behind `modmatmul`, to look at and to multiply by hand."""

from typing import Any

import numpy as np

from numbafp4.arithmetic.digits import MODULI
from numbafp4.cpu import modular as cpu
from numbafp4.formats.checks import check_integer
from numbafp4.ops.checks import check_modulus, integers, residue_dtype
from numbafp4.runtime.context import to_host
from numbafp4.schemes import ALPHABETS, EXACT_UP_TO, scheme_for

# The join's estimate of a quotient is right up to here.
_LARGEST_SUM = 1 << 46


class DigitScheme:
    """Splits residues of a `modulus` into digits, as a `method` of `modmatmul` does, on the host.

    Args:
        modulus: From 2 to 2**64 - 1.
        method: `"base256"`, `"base128"`, `"crt"` or `"base13"`.
        k: For `"crt"`, the longest K that its moduli must cover. None, or more, is as much as int32 holds.
    """

    def __init__(self, modulus: int, method: str, *, k: int | None = None) -> None:
        if not isinstance(method, str) or method not in ALPHABETS:
            raise ValueError(f"method must be one of {', '.join(map(repr, ALPHABETS))}, not {method!r}")
        if k is not None and check_integer(k, "k") < 0:
            raise ValueError(f"k must not be negative, but it is {k}")
        self._method = method
        self._scheme = scheme_for(check_modulus(modulus), ALPHABETS[method], 1 << 31 if k is None else int(k))

    @property
    def modulus(self) -> int:
        return self._scheme.modulus

    @property
    def method(self) -> str:
        return self._method

    @property
    def digits(self) -> int:
        """Each entry has this many."""
        return self._scheme.digits

    @property
    def base(self) -> int | None:
        """This is None for `"crt"`."""
        return self._scheme.alphabet.base or None

    @property
    def moduli(self) -> tuple[int, ...] | None:
        """The digits of `"crt"` are residues by these. Other methods have None."""
        return MODULI[: self.digits] if self._scheme.is_crt else None

    @property
    def largest(self) -> int:
        """The largest magnitude of a digit."""
        return self._scheme.largest

    @property
    def products(self) -> int:
        """One modular product takes this many products of digit matrices."""
        return self._scheme.products

    def max_k(self, accumulator: Any) -> int:
        """The longest K that is always exact in int32, float32 or float64. `modmatmul` sums in such chunks.

        With a base, `digits` products share each sum, and this allows for that.
        """
        if accumulator is None or not any(dtype == accumulator for dtype in EXACT_UP_TO):
            raise TypeError(f"accumulator must be int32, float32 or float64, not {accumulator!r}")
        return self._scheme.most_k(np.dtype(accumulator))

    def split(self, x: Any) -> np.ndarray:
        """Return `[digits, *x.shape]`, lowest first: uint8 for `"base256"`, and otherwise int8."""
        values = to_host(integers(x, "x", self.modulus))
        dtype = np.dtype(np.int8 if self._scheme.alphabet.is_signed else np.uint8)
        return cpu.split(values.reshape(1, -1), self._scheme, 1, dtype).reshape(self.digits, *values.shape)

    def join(self, sums: Any) -> np.ndarray:
        """Return the residues that digits, or sums of their products, stand for. Floats must be whole.

        With a base, `sums[i]` counts `base**i` times, and there may be any number of them. With `"crt"`
        there is one for each of `moduli`.
        """
        sums = np.asarray(sums)
        if sums.dtype.kind not in "iuf":
            raise TypeError(f"sums has dtype {sums.dtype}, but it must hold integers or floats")
        if not sums.ndim or (self._scheme.is_crt and len(sums) != self.digits):
            raise ValueError(f"sums has shape {sums.shape}, but its first axis must be that of the digits")
        values = sums.astype(np.float64, order="C")
        if not ((np.abs(values) <= _LARGEST_SUM) & (values == np.round(values))).all():
            raise ValueError("sums must be whole numbers of at most 2**46 in magnitude")
        totals = np.zeros((1, np.prod(sums.shape[1:], dtype=int)), np.uint64)
        cpu.add_joined(values.reshape(1, len(sums), totals.size), self._scheme, totals)
        return totals.reshape(sums.shape[1:]).astype(residue_dtype(None, self.modulus))

    def __repr__(self) -> str:
        return (
            f"<DigitScheme {self.method} mod {self.modulus}: {self.digits} digits, {self.products} products>"
        )
