"""How each operand of a layer's three products is quantised in training."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

import numbafp4 as nf
from numbafp4.formats import block_format, is_built_in


@dataclass(frozen=True)
class Operand:
    """Options of `numbafp4.quantize`. Blocks lie along the axis that the product sums."""

    format: Any
    block: Any = None
    recipe: str | None = None
    rounding: str = "nearest"
    hadamard: bool = False

    def __post_init__(self) -> None:
        record = block_format(self.format)
        object.__setattr__(self, "format", record.name if is_built_in(record) else record)
        nf.quantize(np.ones((1, 256), np.float32), **vars(self))  # so that a bad option raises now


@dataclass(frozen=True)
class Recipe:
    """The operands of `y = x @ w.T`, of dgrad, `dx = dy @ w`, and of wgrad, `dw = dy.T @ x`.

    None leaves one unquantised. Start from `Recipe.named("nvfp4")`, and use `dataclasses.replace`.
    """

    x: Operand | None = None
    w: Operand | None = None
    dgrad_dy: Operand | None = None
    dgrad_w: Operand | None = None
    wgrad_dy: Operand | None = None
    wgrad_x: Operand | None = None

    def __post_init__(self) -> None:
        names = [field.name for field in fields(self)]
        for name in names:
            if not isinstance(operand := getattr(self, name), Operand | None):
                raise TypeError(f"{name} must be an Operand or None, not {type(operand).__name__}")
        for first, second in zip(names[::2], names[1::2], strict=True):
            a, b = getattr(self, first), getattr(self, second)
            if a and b and a.hadamard != b.hadamard:
                raise ValueError(f"{first} and {second} are multiplied, so they must agree in hadamard")

    @classmethod
    def named(cls, name: str) -> "Recipe":
        """Return `"nvfp4"`, `"mxfp4"`, `"mxfp8"` or `"fp8"`."""
        if name == "nvfp4":
            return cls._of_four_bits(Operand(name), Operand(name, (16, 16)))
        if name == "mxfp4":
            return cls._of_four_bits(Operand(name, recipe="rceil"), Operand(name, (32, 32), "rceil"))
        if name == "mxfp8":
            return cls(*[Operand(name, recipe="rceil")] * 6)
        if name == "fp8":
            rows, squares = Operand(name, 128), Operand(name, (128, 128))
            return cls(rows, squares, rows, squares, rows, rows)
        raise ValueError(f"recipe must be a Recipe, 'nvfp4', 'mxfp4', 'mxfp8' or 'fp8', not {name!r}")

    @classmethod
    def _of_four_bits(cls, rows: Operand, squares: Operand) -> "Recipe":
        """Square blocks give the forward and backward products the same weights."""
        dy = replace(rows, rounding="stochastic")
        return cls(rows, squares, dy, squares, replace(dy, hadamard=True), replace(rows, hadamard=True))
