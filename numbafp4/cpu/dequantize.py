"""Decoding blocks on the CPU."""

import functools
from typing import Any

import numpy as np

from numbafp4.arithmetic import hadamard
from numbafp4.arithmetic.elements import decoder
from numbafp4.arithmetic.floats import FLOAT32, stored_as, writer
from numbafp4.arithmetic.scales import multiplier_for, scaled_value
from numbafp4.blocking import HADAMARD_SIZE, Blocking
from numbafp4.cpu.lanes import LANES, load, store
from numbafp4.cpu.packing import bytes_of, unpack_piece
from numbafp4.cpu.pieces import Piece, pieces, read_only
from numbafp4.cpu.threads import compiled, for_each
from numbafp4.formats import BlockFormat


@compiled
def _rotate_back(values: Any) -> None:
    for start in range(0, len(values), HADAMARD_SIZE):
        hadamard.rotate_back_in_place(values, start)


@functools.cache
def _decode_loop(format: BlockFormat, dtype: np.dtype) -> Any:
    decode, multiplier_of, write = decoder(format.element), multiplier_for(format), writer(dtype)

    def decode_blocks(codes: Any, place: Any, scales: Any, global_scales: Any, values: Any) -> None:
        first_row, first_column, rows, height, width = place
        columns = codes.shape[1]
        first_block, last_block = first_column // width, (first_column + columns - 1) // width
        for row in range(codes.shape[0]):
            matrix = (first_row + row) // rows
            line, global_scale = scales[matrix, (first_row + row) % rows // height], global_scales[matrix]
            for block in range(first_block, last_block + 1):
                multiplier = multiplier_of(line[block], global_scale)
                end = min((block + 1) * width - first_column, columns)
                for column in range(max(block * width - first_column, 0), end, LANES):
                    at, count = row * columns + column, end - column
                    store(values, at, count, write(scaled_value(decode(load(codes, at, count)), multiplier)))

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
        place = (piece.row, piece.column, blocking.rows, blocking.rows_per_scale, blocking.block_columns)
        loop(codes, place, scales, global_scales, values.view(stored_as(dtype)))
        if blocking.hadamard:
            _rotate_back(values.reshape(-1))
        if not in_place:
            with np.errstate(all="ignore"):
                piece.put(out, values)

    for_each(run, pieces(out.shape))
