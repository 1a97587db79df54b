"""Decoding blocks on the CPU."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numbafp4.arithmetic.elements import decoder
from numbafp4.arithmetic.floats import FLOAT32, magnitude_bits, stored_as, writer
from numbafp4.arithmetic.primitives import multiply
from numbafp4.arithmetic.scales import multiplier_for, safe_multiplier, scaled_value
from numbafp4.blocking import Blocking
from numbafp4.cpu.blocks import RowWalker, blocks_in, line_of, place_of, rotate
from numbafp4.cpu.lanes import LANES, load, store
from numbafp4.cpu.loops import specialised
from numbafp4.cpu.packing import bytes_of, unpack_piece
from numbafp4.cpu.pieces import Piece, pieces, read_only
from numbafp4.device.specialise import device
from numbafp4.formats import BlockFormat
from numbafp4.operands import Packed
from numbafp4.runtime.threads import for_each


@dataclass(frozen=True)
class _Decoder(RowWalker):
    format: BlockFormat
    dtype: np.dtype

    @device
    def step(self, at: int, count: int, multiplier: Any, arrays: Any) -> None:
        codes, values = arrays
        elements = decoder(self.format.element)(load(codes, at, count))
        if magnitude_bits(multiplier) <= safe_multiplier(self.format.element):
            store(values, at, count, writer(self.dtype)(multiply(elements, multiplier)))
        else:
            store(values, at, count, writer(self.dtype)(scaled_value(elements, multiplier)))

    @specialised
    def decode(self, codes: Any, place: Any, scales: Any, global_scales: Any, values: Any) -> None:
        blocks = blocks_in(place, codes.shape[1])
        multipliers = np.empty(blocks, np.float32)
        for row in range(codes.shape[0]):
            matrix, down = line_of(place, row)
            first = (matrix * scales.shape[1] + down) * scales.shape[2] + place.first_block
            for block in range(0, blocks, LANES):
                scale = load(scales, first + block, blocks - block)
                multiplier = multiplier_for(self.format)(scale, global_scales[matrix])
                store(multipliers, block, blocks - block, multiplier)
            self.walk(place, row, codes.shape[1], multipliers, (codes, values))


def dequantize(
    parts: tuple[np.ndarray, np.ndarray, np.ndarray | None], blocking: Blocking, out: np.ndarray
) -> None:
    """Fill `out`, which has the block axis last, and any strides."""
    if blocking.bands > 1:
        banded = Packed(blocking, *parts).by_bands()
        parts, blocking, out = banded[1:], banded.blocking, out.reshape(banded.blocking.shape)
    format, (data, scales, global_scale) = blocking.format, parts
    scales = read_only(scales, FLOAT32).view(np.int32) if format.scale is None else read_only(scales)
    scales = scales.reshape(blocking.matrices, blocking.scale_rows, blocking.blocks_across)
    global_scales = np.ones(blocking.matrices) if global_scale is None else global_scale.reshape(-1)
    global_scales = read_only(global_scales, FLOAT32)
    dtype = FLOAT32 if blocking.hadamard else out.dtype
    in_place = out.flags.c_contiguous and out.flags.aligned and dtype == out.dtype

    def run(piece: Piece) -> None:
        codes = read_only(unpack_piece(bytes_of(piece, data, format.element), piece.columns, format.element))
        values = piece.of(out) if in_place else np.empty(codes.shape, dtype)
        place = place_of(piece, blocking, blocking.rows_per_scale)
        _Decoder(format, dtype).decode(codes, place, scales, global_scales, values.view(stored_as(dtype)))
        if blocking.hadamard:
            rotate(values.reshape(-1), back=True)
        if not in_place:
            with np.errstate(all="ignore"):
                piece.put(out, values)

    for_each(run, pieces(out.shape))
