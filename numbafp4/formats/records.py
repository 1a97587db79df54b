"""Element and block formats, as frozen records that the kernels are generated from."""

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import Any, Literal

from numbafp4.formats.checks import Block, check_flag, check_integer, checked_block

# Arithmetic is float32, and needs room on both sides of a format's values.
_WIDEST_EXPONENT = 64

# By the kind of scale. The first is the default.
_RECIPES = {
    "float32": ("amax", "search"),
    "exponent": ("floor", "rceil", "even", "ceil", "search"),
    "float": ("te", "modelopt", "torchao", "compressed-tensors", "rceil", "four-over-six", "search"),
}

# The library's own records, by name.
BUILT_IN: dict[str, "ElementFormat | BlockFormat"] = {}


class _Record:
    name: str
    # Its fields as JSON. `torch.compile` can guard a string, and pass it to an operator.
    _json: str

    def _check_name_and(self, *flags: str) -> None:
        if not isinstance(self.name, str) or not self.name or not self.name.isprintable():
            raise TypeError(f"a format's name must be printable text, not {self.name!r}")
        vars(self).update({flag: check_flag(getattr(self, flag), flag) for flag in flags})

    def __getstate__(self: Any) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        """A record from an earlier release gains the fields and recipes that it lacks."""
        self.__init__(**state)

    def __repr__(self) -> str:
        """This keys compiled code, so only the library's own records go by their names alone."""
        kind = type(self).__name__
        if BUILT_IN.get(self.name) == self:
            return f"<{kind} {self.name}>"
        return f"{kind}({', '.join(f'{name}={value!r}' for name, value in self.__getstate__().items())})"


@dataclass(frozen=True, repr=False)
class ElementFormat(_Record):
    """A narrow number: a sign bit (if `signed`), an exponent `e` and a mantissa `m`, in that order.

    `e = 0` stands for `m * 2**(1 - bias - mantissa_bits)`, and any other `e` for
    `(1 + m / 2**mantissa_bits) * 2**(e - bias)`. An unsigned format with no mantissa, such as e8m0, has no
    zero: its code 0 is `2**-bias`.

    Args:
        name: For reports. Formats are told apart by all their fields.
        bits: 2 to 8.
        mantissa_bits: The bits that are left over make the exponent.
        bias: None is IEEE's. With no exponent bits, it is the one that makes the values integers.
        max_code: Magnitudes above it are NaN. None makes them all finite.
        has_infinity: Whether the first magnitude above `max_code` is infinity instead.
        signed: Whether there is a sign bit.
        unsigned_zero: Whether the code of -0 is NaN instead, as in the `fnuz` types.
        twos_complement: Whether negative codes are an integer's, and so reach one step further.
    """

    name: str
    bits: int
    mantissa_bits: int
    bias: int = None  # type: ignore[assignment]
    max_code: int = None  # type: ignore[assignment]
    has_infinity: bool = False
    signed: bool = True
    unsigned_zero: bool = False
    twos_complement: bool = False

    def __post_init__(self) -> None:
        self._check_name_and("has_infinity", "signed", "unsigned_zero", "twos_complement")
        self._set_integer("bits", 2, 8)
        self._set_integer("mantissa_bits", 0, self.bits - self.signed)
        usual_bias = (1 << self.exponent_bits - 1) - 1 if self.exponent_bits else 1 - self.mantissa_bits
        self._set_integer("bias", -127, 127, usual_bias)
        self._set_integer("max_code", 1, self.top_code, self.top_code)
        if reason := self._flaw():
            raise ValueError(f"the format {self.name!r} is impossible: {reason}")
        vars(self)["_json"] = json.dumps(dataclasses.asdict(self))

    def _set_integer(self, field: str, low: int, high: int, usual: int | None = None) -> None:
        value = check_integer(usual if getattr(self, field) is None else getattr(self, field), field)
        if not low <= value <= high:
            raise ValueError(
                f"{field} is {value}, but in the format {self.name!r} it must be {low} to {high}"
            )
        object.__setattr__(self, field, value)

    def _flaw(self) -> str | None:
        if self.has_infinity and (self.max_code == self.top_code or not self.has_nan or self.is_exponent):
            return "infinity needs a code above max_code, a NaN beside it, and a format with a zero"
        if (self.unsigned_zero or self.twos_complement) and not self.signed:
            return "unsigned_zero and twos_complement need a sign bit"
        if self.twos_complement and (self.exponent_bits or self.has_nan):
            return "two's complement is for integers, which have no exponent bits and no NaN"
        limit = 127 if self.is_exponent else _WIDEST_EXPONENT
        if self.min < 2.0**-limit or self.emax > limit:
            return f"its values run from {self.min:.3g} to {self.max:.3g}, past 2**±{limit}"
        return None

    @property
    def exponent_bits(self) -> int:
        return self.bits - self.signed - self.mantissa_bits

    @property
    def top_code(self) -> int:
        """The magnitude with every bit set."""
        return (1 << self.bits - self.signed) - 1

    @property
    def is_exponent(self) -> bool:
        """Say whether it holds only powers of two, with no sign and no zero."""
        return not self.signed and not self.mantissa_bits

    @property
    def is_symmetric(self) -> bool:
        """Say whether flipping the top bit negates every code."""
        return self.signed and not (self.unsigned_zero or self.twos_complement)

    @property
    def has_nan(self) -> bool:
        return self.unsigned_zero or self.max_code + self.has_infinity < self.top_code

    @property
    def nan_code(self) -> int:
        """What NaN encodes to. With no NaN, that is the largest value."""
        return self.top_code + self.unsigned_zero

    @property
    def max(self) -> float:
        """The largest finite value."""
        return self._magnitude(self.max_code)

    @property
    def min(self) -> float:
        """The smallest positive value."""
        return self._magnitude(0 if self.is_exponent else 1)

    @property
    def emax(self) -> int:
        """The exponent of the largest finite value."""
        return math.frexp(self.max)[1] - 1

    @property
    def precision(self) -> int:
        """The significant bits in the top binade."""
        return min(self.mantissa_bits + 1, self.max_code.bit_length())

    def _magnitude(self, code: int) -> float:
        exponent, mantissa = divmod(code, 1 << self.mantissa_bits)
        if exponent or self.is_exponent:
            return math.ldexp(mantissa + (1 << self.mantissa_bits), exponent - self.bias - self.mantissa_bits)
        return math.ldexp(mantissa, 1 - self.bias - self.mantissa_bits)


@dataclass(frozen=True, repr=False)
class BlockFormat(_Record):
    """Elements that share one scale per block.

    Args:
        name: For reports. Formats are told apart by all their fields.
        element: A signed ElementFormat, or the name of one.
        block: The default block, as for `quantize`.
        scale: The ElementFormat of the scales, or its name. It needs a NaN. None is plain float32.
        recipes: The rules for choosing scales, with the default first. Empty is all that suit the `scale`.
            `"search"` is always among them.
        has_global_scale: Whether each matrix also has a float32 multiplier, as in NVFP4.
    """

    name: str
    element: ElementFormat
    block: Block
    scale: ElementFormat | None
    recipes: tuple[str, ...] = ()
    has_global_scale: bool = False

    def __post_init__(self) -> None:
        from numbafp4.formats.names import element_format

        self._check_name_and("has_global_scale")
        scale = None if self.scale is None else element_format(self.scale)
        vars(self).update(element=element_format(self.element), block=checked_block(self.block), scale=scale)
        if reason := self._flaw():
            raise ValueError(f"the format {self.name!r} is impossible: {reason}")
        is_e2m1 = dataclasses.astuple(self.element)[1:] == (4, 1, 1, 7, False, True, False, False)
        suited = [name for name in _RECIPES[self.scale_kind] if is_e2m1 or name != "four-over-six"]
        given = [self.recipes] if isinstance(self.recipes, str) else list(self.recipes or suited)
        if unsuited := [name for name in given if name not in suited]:
            raise ValueError(
                f"{self.name} can have no recipe {unsuited[0]!r}, only {', '.join(map(repr, suited))}"
            )
        vars(self)["recipes"] = tuple(dict.fromkeys([*given, "search"]))
        vars(self)["_json"] = json.dumps(dataclasses.asdict(self))

    def _flaw(self) -> str | None:
        if not self.element.signed:
            return f"values have both signs, and its element {self.element.name} has none"
        if self.scale and not self.scale.has_nan:
            return f"its scale {self.scale.name} has no NaN, to mark a block that is not finite"
        if self.has_global_scale and self.scale_kind != "float":
            return "a global scale is for scales with a narrow range, not for float32 or exponents"
        if self.scale and self.scale_kind == "float" and abs(self.element.emax + self.scale.emax) > 100:
            return "its element times its scale leaves float32 no room"
        return None

    @property
    def scale_kind(self) -> Literal["float32", "exponent", "float"]:
        return "float32" if self.scale is None else "exponent" if self.scale.is_exponent else "float"

    @property
    def fits_bfloat16(self) -> bool:
        """Say whether it has one-byte scales, and every code times one of them has at most eight bits."""
        sizes = self.element.precision, self.scale.precision if self.scale else 24
        return sum(sizes) - (1 in sizes) <= 8


def packing_group(element: ElementFormat) -> tuple[int, int]:
    """Return the fewest codes that fill whole bytes, and those bytes."""
    bits = math.lcm(element.bits, 8)
    return bits // element.bits, bits // 8


def packed_length(element: ElementFormat, length: int) -> int:
    """Return the bytes in a packed row of `length` codes."""
    codes, size = packing_group(element)
    return -(-length // codes) * size
