"""Loading and storing runs of values, thread tiles and runs of codes, in the widest accesses."""

import math
from dataclasses import dataclass

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT32
from numbafp4.arithmetic.primitives import Int, bits_of, float_of, i32, minimum
from numbafp4.device.ptx.memory import load_integer, load_words, store_if_less, store_words
from numbafp4.device.ptx.packed import pack_bf16x2, pack_f16x2, unpack_bf16x2, unpack_f16x2
from numbafp4.device.specialise import device, inline, unrolled
from numbafp4.kernels.quant.vectorized.tiles import RUN, THREAD_ROWS, Matrices, ThreadTile, is_inside


@dataclass(frozen=True)
class Span:
    """Aligned global memory, as *units*: words, or smaller integers if words do not fill it."""

    nbytes: int

    @property
    def unit(self) -> int:
        return math.gcd(self.nbytes, 4)

    @property
    def units(self) -> int:
        return self.nbytes // self.unit

    @property
    def vector(self) -> int:
        """The words in one access."""
        return math.gcd(self.units, 4)

    @device
    def load(self, address: Int) -> tuple:
        if self.unit < 4:
            load_unit = load_integer(f"uint{8 * self.unit}")
            return tuple(load_unit(address + self.unit * i) for i in unrolled(self.units))
        load = load_words("global", self.vector, ahead=True)
        vectors = tuple(load(address + 4 * i) for i in unrolled(0, self.units, self.vector))
        return tuple(vectors[i // self.vector][i % self.vector] for i in unrolled(self.units))

    @device
    def store(self, address: Int, units: tuple) -> None:
        if self.unit < 4:
            for i in unrolled(self.units):
                store_if_less(self.unit)(address + self.unit * i, units[i], 0, 1)
            return
        for i in unrolled(0, self.units, self.vector):
            words = tuple(units[i + j] for j in unrolled(self.vector))
            store_words("global", self.vector)(address + 4 * i, words)


@dataclass(frozen=True)
class FloatRun:
    """Neighbouring values of a `dtype`, which a thread holds as float32."""

    dtype: np.dtype
    length: int

    @property
    def span(self) -> Span:
        return Span(self.length * self.dtype.itemsize)

    @device
    def load(self, address: Int) -> tuple:
        return self.widened(self.span.load(address))

    @device
    def store(self, address: Int, values: tuple) -> None:
        self.span.store(address, self.words(values))

    @device
    def narrowed(self, values: tuple) -> tuple:
        """Return the values as they would be after a store and a load."""
        return self.widened(self.words(values))

    @device
    def widened(self, words: tuple) -> tuple:
        if self.dtype == FLOAT32:
            return tuple(float_of(words[i]) for i in unrolled(self.length))
        unpack = unpack_bf16x2 if self.dtype == BFLOAT16 else unpack_f16x2
        pairs = tuple(unpack(words[i]) for i in unrolled(self.length // 2))
        return tuple(pairs[i // 2][i % 2] for i in unrolled(self.length))

    @device
    def words(self, values: tuple) -> tuple:
        if self.dtype == FLOAT32:
            return tuple(bits_of(values[i]) for i in unrolled(self.length))
        pack = pack_bf16x2 if self.dtype == BFLOAT16 else pack_f16x2
        return tuple(pack(values[i], values[i + 1]) for i in unrolled(0, self.length, 2))


@dataclass(frozen=True)
class TileTransfer:
    """Moves a thread tile, which a thread holds as four runs."""

    dtype: np.dtype
    transposed: bool
    run: int = RUN

    @property
    def floats(self) -> FloatRun:
        return FloatRun(self.dtype, THREAD_ROWS if self.transposed else self.run)

    @device
    def load(self, x: Matrices, tile: ThreadTile) -> tuple:
        """Past an edge it repeats the last row or run, which changes the maximum of no block that exists."""
        start, size = x.address + tile.matrix * x.matrix_pitch, self.dtype.itemsize
        column = minimum(tile.column, x.columns - self.run)
        if self.transposed:
            corner = start + column * x.pitch + minimum(tile.row, x.rows - THREAD_ROWS) * size
            columns = tuple(self.floats.load(corner + i * x.pitch) for i in unrolled(self.run))
            return tuple(tuple(columns[i][row] for i in unrolled(self.run)) for row in unrolled(THREAD_ROWS))
        return tuple(
            self.floats.load(start + column * size + minimum(tile.row + i, x.rows - 1) * x.pitch)
            for i in unrolled(THREAD_ROWS)
        )

    @device
    def store(self, x: Matrices, tile: ThreadTile, runs: tuple) -> None:
        """The tile must start inside its matrix."""
        if self.transposed:
            start, size = x.address + tile.matrix * x.matrix_pitch, self.dtype.itemsize
            for i in unrolled(self.run):
                column = tuple(runs[row][i] for row in unrolled(THREAD_ROWS))
                self.floats.store(start + (tile.column + i) * x.pitch + tile.row * size, column)
        else:
            for i in unrolled(THREAD_ROWS):
                if is_inside(x, tile, i):
                    self.store_row(x, tile, i, runs[i])

    @device
    def store_row(self, x: Matrices, tile: ThreadTile, row: Int, values: tuple) -> None:
        """The matrix must not be transposed."""
        start = x.address + tile.matrix * x.matrix_pitch + tile.column * self.dtype.itemsize
        self.floats.store(start + (tile.row + row) * x.pitch, values)


@dataclass(frozen=True)
class CodeRun:
    """Neighbouring codes that lie `bits` apart, which a thread holds as *quads*: a word for each four."""

    bits: int
    length: int = RUN

    @property
    def span(self) -> Span:
        return Span(self.length * self.bits // 8)

    @device
    def offset_of(self, position: Int) -> Int:
        """Return the byte at which the run with this first code starts."""
        return (position >> 3) * self.bits if self.bits % 2 else (position >> 2) * (self.bits // 2)

    @device
    def load(self, address: Int) -> tuple:
        """The bits above each quad are arbitrary."""
        units = self.span.load(address)
        return tuple(self.quad(units, 4 * self.bits * i) for i in unrolled(self.length // 4))

    @device
    def quad(self, units: tuple, first_bit: int) -> Int:
        width, word = 8 * self.span.unit, i32(0)
        for i in unrolled(self.span.units):
            shift = width * i - first_bit
            if -width < shift < 4 * self.bits:
                word = i32(word | _shifted(units[i] & (1 << width) - 1, shift))
        return word

    @device
    def store(self, address: Int, quads: tuple) -> None:
        """The quads must have no other bits set."""
        width = 8 * self.span.unit
        self.span.store(address, tuple(self.unit(quads, width * i) for i in unrolled(self.span.units)))

    @device
    def unit(self, quads: tuple, first_bit: int) -> Int:
        word = i32(0)
        for i in unrolled(self.length // 4):
            shift = 4 * self.bits * i - first_bit
            if -4 * self.bits < shift < 8 * self.span.unit:
                word = i32(word + _shifted(quads[i], shift))
        return word


@inline
def _shifted(word: Int, left: int) -> Int:
    return word << left if left >= 0 else word >> -left
