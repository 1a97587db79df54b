"""Where an export's quantised weights come from: rounded as they are read, or given by the caller.

`parts_of` takes weights that servers fuse, and yields each one's codes, scales and any global divisor.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from numbafp4.arithmetic.primitives import bits_of
from numbafp4.arithmetic.recipes import recipe_for
from numbafp4.checkpoints.modules import MULTIPLIERS
from numbafp4.checkpoints.selection import Selection, module_of
from numbafp4.checkpoints.sources import EXPERT, Source
from numbafp4.cpu.pieces import pieces
from numbafp4.formats import BlockFormat
from numbafp4.ops.arrays import on_host
from numbafp4.ops.blocks import quantize
from numbafp4.quantized import QuantizedArray

# The half of a stack's rows that each projection has.
_HALVES = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}


class Rounding:
    def __init__(self, format: BlockFormat, recipe: str, device: str | None) -> None:
        quantize(np.ones(32), format, recipe=recipe)  # so that a bad recipe raises now
        self._format, self._recipe, self._device, self.metadata = format, recipe, device, dict[str, str]()

    def parts_of(self, weights: list[Source]) -> Iterator[list[np.ndarray]]:
        largest = max(map(_largest_magnitude, weights), default=None)
        amax, divisors = largest if self._format.has_global_scale else None, []
        if amax is not None:  # The recipe's own divisor: inverting the multiplier would round twice.
            divisors = [
                np.array([recipe_for(self._format, self._recipe).matrix(bits_of(amax)).up], np.float32)
            ]
        for weight in weights:
            q = quantize(weight.read(), self._format, recipe=self._recipe, amax=amax, device=self._device)
            yield [q.data, q.scales, *divisors]


def _largest_magnitude(weight: Source) -> np.float32:
    values = weight.read()
    with np.errstate(all="ignore"):
        largest = np.max(
            [np.abs(piece.of(values).astype(np.float32)).max() for piece in pieces(values.shape)]
        )
    if not np.isfinite(largest):
        raise ValueError(f"{weight.name!r} holds NaN or infinity, and would decode to NaN")
    return largest


def format_of(weights: Any) -> BlockFormat:
    """Check that a standard layout can hold the caller's weights, and return their format."""
    if not isinstance(weights, Mapping) or not weights:
        raise TypeError("weights must be a mapping from names to QuantizedArrays, with one or more")
    first = next(iter(weights.values()))
    for name, q in weights.items():
        if not isinstance(q, QuantizedArray):
            raise TypeError(f"{name} must be a QuantizedArray, not {type(q).__name__}")
        block = q._blocking.block_columns if q._blocking.block_rows > 1 and q.format.scale else q.block
        if (q.format, block, q.axis, q.hadamard) != (first.format, q.format.block, q.ndim - 1, False):
            raise ValueError(
                f"{name} is {q!r}, but a standard layout has one format, with its own block along the "
                "last axis and no rotation: use save_checkpoint"
            )
    return first.format


class Given:
    """`notes` are of what servers will not take."""

    def __init__(
        self, selection: Selection, groups: list[list[str]], weights: Mapping[str, QuantizedArray]
    ) -> None:
        self._matrices, unused = dict[str, QuantizedArray](), dict.fromkeys(weights)
        for name in selection.chosen:
            key = next(key for key in selection.aliases(selection.sources[name]) if key in weights)
            self._matrices[name] = _matrix_for(selection.sources[name], key, weights[key])
            unused.pop(key, None)
        for key in unused:
            reasons = (
                why
                for name, why in selection.kept.items()
                if key in selection.aliases(selection.sources[name])
            )
            raise ValueError(
                f"{key} cannot be stored quantised: {next(reasons, 'the model has no such weight')}"
            )
        scales = {name: q.global_scale for name, q in self._matrices.items() if q.global_scale is not None}
        self._divisors = {name: _divisor(name, scale) for name, scale in scales.items()}
        exact = {name: float(scale) for name, scale in scales.items() if 1 / self._divisors[name] != scale}
        self.metadata = {MULTIPLIERS: json.dumps(exact)} if exact else {}
        apart = [
            group for group in groups if len({float(scales[name]) for name in group if name in scales}) > 1
        ]
        self.notes = [
            f"vLLM and SGLang need one amax for {' and '.join(map(module_of, group))}, which they fuse"
            for group in apart[:1]
        ]

    def parts_of(self, weights: list[Source]) -> Iterator[list[np.ndarray]]:
        for weight in weights:
            q = self._matrices[weight.name]
            yield [
                q.data,
                q.scales,
                *([self._divisors[weight.name]] if weight.name in self._divisors else []),
            ]


def _matrix_for(source: Source, key: str, q: QuantizedArray) -> QuantizedArray:
    """An expert's matrix may be a part of the caller's stack."""
    part, rows = q, source.shape[-2]
    if q.ndim == 3 and (expert := EXPERT.fullmatch(source.name)):
        number = int(source.name.split(".")[-3])
        half = _HALVES.get(expert[2], 0) if q.shape[1] == 2 * rows else None
        part = (
            q
            if number >= len(q)
            else q[number]
            if half is None
            else q[number][half * rows : (half + 1) * rows]
        )
    if part.shape != source.shape:
        raise ValueError(f"{key} has shape {q.shape}, but the model's {source.name} has {source.shape}")
    if part._blocking.bands > 1:
        raise ValueError(
            f"{key} has several global scales, and a standard layout holds one: use save_checkpoint"
        )
    return on_host(part)


def _divisor(name: str, multiplier: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        divisor = (1 / multiplier).reshape(1)
    if not (np.isfinite(divisor) and divisor):
        raise ValueError(f"{name} has the global scale {multiplier}, whose inverse cannot be stored")
    return divisor
