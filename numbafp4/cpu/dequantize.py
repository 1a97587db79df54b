"""Decoding blocks on the CPU."""

import functools
from typing import Any

import numpy as np

from numbafp4.arithmetic import hadamard
from numbafp4.arithmetic.elements import decoder
from numbafp4.arithmetic.floats import FLOAT32, magnitude_bits, stored_as, writer
from numbafp4.arithmetic.primitives import multiply
from numbafp4.arithmetic.scales import multiplier_for, safe_multiplier, scaled_value
from numbafp4.blocking import HADAMARD_SIZE, Blocking
from numbafp4.cpu.blocks import blocks_in, line_of, place_of, row_walker
from numbafp4.cpu.lanes import LANES, load, store
from numbafp4.cpu.loops import compiled
from numbafp4.cpu.packing import bytes_of, unpack_piece
from numbafp4.cpu.pieces import Piece, pieces, read_only
from numbafp4.device.specialise import inline
from numbafp4.formats import BlockFormat
from numbafp4.runtime.threads import for_each


@compiled
def _rotate_back(values: Any) -> None:
    for start in range(0, len(values), HADAMARD_SIZE):
        hadamard.rotate_back_in_place(values, start)


@functools.cache
def _decode_loop(format: BlockFormat, dtype: np.dtype) -> Any:
    decode, multiplier_of, write = decoder(format.element), multiplier_for(format), writer(dtype)

    cannot_overflow = safe_multiplier(format.element)

    @inline
    def decode_vector(at: int, count: int, multiplier: Any, arrays: Any) -> None:
        codes, values = arrays
        elements = decode(load(codes, at, count))
        if magnitude_bits(multiplier) <= cannot_overflow:
            store(values, at, count, write(multiply(elements, multiplier)))
        else:
            store(values, at, count, write(scaled_value(elements, multiplier)))

    walk = row_walker(decode_vector)

    def decode_blocks(codes: Any, place: Any, scales: Any, global_scales: Any, values: Any) -> None:
        blocks = blocks_in(place, codes.shape[1])
        multipliers = np.empty(blocks, np.float32)
        for row in range(codes.shape[0]):
            matrix, down = line_of(place, row)
            first = (matrix * scales.shape[1] + down) * scales.shape[2] + place.first_block
            for block in range(0, blocks, LANES):
                scale = load(scales, first + block, blocks - block)
                store(multipliers, block, blocks - block, multiplier_of(scale, global_scales[matrix]))
            walk(place, row, codes.shape[1], multipliers, (codes, values))

    return compiled(decode_blocks, format, dtype)


def dequantize(
    parts: tuple[np.ndarray, np.ndarray, np.ndarray | None], blocking: Blocking, out: np.ndarray
) -> None:
    """`out` has the block axis last, and any strides."""
    format, (data, scales, global_scale) = blocking.format, parts
    scales = read_only(scales, FLOAT32).view(np.int32) if format.scale is None else read_only(scales)
    scales = scales.reshape(blocking.matrices, blocking.scale_rows, blocking.blocks_across)
    global_scales = np.ones(blocking.matrices) if global_scale is None else global_scale.reshape(-1)
    global_scales = read_only(global_scales, FLOAT32)
    dtype = FLOAT32 if blocking.hadamard else out.dtype
    in_place = out.flags.c_contiguous and out.flags.aligned and dtype == out.dtype
    loop = _decode_loop(format, dtype)

    def run(piece: Piece) -> None:
        codes = read_only(unpack_piece(bytes_of(piece, data, format.element), piece.columns, format.element))
        values = piece.of(out) if in_place else np.empty(codes.shape, dtype)
        place = place_of(piece, blocking, blocking.rows_per_scale)
        loop(codes, place, scales, global_scales, values.view(stored_as(dtype)))
        if blocking.hadamard:
            _rotate_back(values.reshape(-1))
        if not in_place:
            with np.errstate(all="ignore"):
                piece.put(out, values)

    for_each(run, pieces(out.shape))
