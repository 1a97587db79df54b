"""Epilogues turn a thread's sums into output. It has two neighbouring channels, for two tokens in eight.

target = epilogue.aim(params, work, n_block, thread)     before the loop along K, to start its loads early
target = epilogue.prepare(params, target)                after that loop
epilogue.store(target, token, even, odd)                 for every eight tokens: both channels' sums for
                                                         the thread's even token and for its odd one
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numba import int32

from numbafp4.arithmetic.activations import GEGLU, GPT_OSS, RELU2, SWIGLU, activation
from numbafp4.arithmetic.floats import BFLOAT16, FLOAT16, FLOAT32, from_bfloat16, from_float16
from numbafp4.arithmetic.modular import reduce_word
from numbafp4.arithmetic.primitives import Float, Int, bits_of, ceil_div, float_of, i32, minimum, select
from numbafp4.device.ptx.memory import (
    load_integer,
    load_words,
    store_if_less,
    store_pair_if_less,
    store_shared_half,
    store_words,
)
from numbafp4.device.ptx.packed import pack_bf16x2, pack_f16x2
from numbafp4.device.ptx.warp import float_from_lane, from_partner_lane
from numbafp4.device.ptx.words import sigmoid
from numbafp4.device.specialise import device, inline, unrolled
from numbafp4.kernels.gemm.layout import ATOM_N
from numbafp4.kernels.gemm.problem import Params, Role, Work, own_channels, seat
from numbafp4.kernels.gemm.scaling import ONES, channel_scales, token_scale
from numbafp4.runtime.kernel import Address, TensorMap

# An epilogue writes these, and reads a bias in any of them.
FLOAT_DTYPES = (FLOAT32, BFLOAT16, FLOAT16)

Pair = tuple[Any, Any]


@dataclass(frozen=True)
class TileWriter:
    """Runs an epilogue over one n_block of a tile, after applying the tokens' scales if they have any."""

    epilogue: Any
    m: int
    has_token_scales: bool

    @property
    def warp_loads(self) -> int:
        return ceil_div(self.m, 32) * self.has_token_scales

    @device
    def token_scales(self, params: Params, work: Work, thread: Int) -> tuple:
        """The warp loads all at once, since loads between stores would each wait for L2."""
        row = work.row + (thread & 31)
        return tuple(token_scale(params, 0, row + 32 * i) for i in unrolled(self.warp_loads))

    @device
    def write(
        self, params: Params, work: Work, target: Any, role: Role, held: tuple, acc: Any, first: int
    ) -> None:
        """Store the sums that start at `acc[first]`. `held` is what `token_scales` gave."""
        self.store_all(work, self.epilogue.prepare(params, target), role.thread, held, acc, first)

    @device
    def store_all(self, work: Work, target: Any, thread: Int, held: tuple, acc: Any, first: int) -> None:
        for group in unrolled(self.m // 8):
            if 8 * (group & -4) < work.rows:  # the same in every lane, and for four groups
                at, token = first + 4 * group, 8 * group
                even, odd = (acc[at], acc[at + 2]), (acc[at + 1], acc[at + 3])
                if self.has_token_scales:
                    lane = token % 32 + i32(2 * (thread & 3))
                    even, odd = (
                        _scaled(even, held[group // 4], lane),
                        _scaled(odd, held[group // 4], lane + 1),
                    )
                self.epilogue.store(target, token, even, odd)


@inline
def _scaled(pair: Pair, held: Float, lane: Int) -> Pair:
    scale = float_from_lane(held, lane)
    return pair[0] * scale, pair[1] * scale


class FloatOutput(NamedTuple):
    address: Address
    bias: Address
    bias_dtype: int32  # its place in FLOAT_DTYPES
    bias_pitch: int32  # 0 if the experts share it


class MappedOutput(NamedTuple):
    address: Address
    bias: Address
    bias_dtype: int32
    bias_pitch: int32
    matrix: TensorMap


class Target(NamedTuple):
    """Says where a thread's first token goes, and for each channel how many tokens exist from there on."""

    address: Int
    pitch: Int
    rows: tuple[Int, Int]
    half: Int
    scales: Pair
    biases: Pair  # as bits until `prepare`, since converting them sooner would wait for their loads


@dataclass(frozen=True)
class FloatEpilogue:
    """Applies the channels' scales, adds the bias, and stores `dtype`."""

    dtype: np.dtype
    has_channel_scales: bool
    packs_pairs: bool  # two 16-bit neighbours share an aligned word
    is_staged: bool = False  # it writes to shared memory, as `staging.py` aims it

    halves: ClassVar = 1  # of N, that a warp reads side by side
    channels_per_item: ClassVar = 1

    @property
    def params(self) -> type:
        return MappedOutput if self.is_staged else FloatOutput

    @property
    def row_bytes(self) -> int:
        """An n_block's share of a row of the output."""
        return ATOM_N // self.channels_per_item * self.dtype.itemsize

    @device
    def aim(self, params: Params, work: Work, n_block: Int, thread: Int) -> Target:
        """Find the thread's place. An n_block past the last stores nothing."""
        out, n, half = params.out, params.problem.n, seat(thread, self.halves)[0]
        column, channel = own_channels(n, work.n_block + n_block, thread, self.halves)
        size = self.dtype.itemsize // self.channels_per_item
        columns, token = n >> self.halves - 1, 2 * (thread & 3) + half
        rows = tuple(i32(work.rows - token) if column + i < columns else i32(0) for i in unrolled(2))
        biases = tuple(_bias_bits(out, work.expert, minimum(channel + i, n - 1)) for i in unrolled(2))
        scales = channel_scales(params.scales, work.expert, 0, channel) if self.has_channel_scales else ONES
        address = out.address + (work.row + token) * n * size + column * (size * self.halves)
        return Target(address, n * size, rows, half, scales, biases)

    @device
    def prepare(self, params: Params, target: Target) -> Target:
        biases = tuple(as_float(params.out.bias_dtype, target.biases[i]) for i in unrolled(2))
        return Target(target.address, target.pitch, target.rows, target.half, target.scales, biases)

    @device
    def store(self, target: Target, token: Int, even: Pair, odd: Pair) -> None:
        self.store_token(target, token, self.finished(target, even))
        self.store_token(target, token + 1, self.finished(target, odd))

    @device
    def finished(self, target: Target, sums: Pair) -> Pair:
        return tuple(sums[i] * target.scales[i] + target.biases[i] for i in unrolled(2))  # type: ignore

    @device
    def store_token(self, target: Target, token: Int, values: Pair) -> None:
        if self.packs_pairs:
            self.put(target, token, self.packed(values[0], values[1]), 0, True)
        else:
            for i in unrolled(2):
                self.put(target, token, self.packed(values[i], values[i]), i, False)

    @device
    def put(self, target: Target, token: Int, word: Int, column: Int, is_pair: bool) -> None:
        """Store one item, or a pair."""
        size = self.dtype.itemsize
        if self.is_staged:  # a swizzle of 128 bytes moves an odd token's chunk
            address = (
                i32(target.address ^ 16 * (token & 1) * (self.row_bytes // 128)) + token * self.row_bytes
            )
            store_words("shared", 1)(address, (word,)) if is_pair else store_shared_half(address, word)
        elif is_pair:
            store_if_less(4)(target.address + token * target.pitch, word, token, target.rows[0])
        else:
            address = target.address + token * target.pitch + column * size
            store_if_less(size)(address, word, token, target.rows[1] if column else target.rows[0])

    @device
    def packed(self, low: Float, high: Float) -> Int:
        """Return a word that starts with `low`, and also holds `high` if there is room."""
        if self.dtype == FLOAT32:
            return bits_of(low)
        return pack_f16x2(low, high) if self.dtype == FLOAT16 else pack_bf16x2(low, high)


@inline
def bias_at(out: FloatOutput, expert: Int, channel: Int) -> Float:
    return as_float(out.bias_dtype, _bias_bits(out, expert, channel))


@inline
def _bias_bits(out: FloatOutput, expert: Int, channel: Int) -> Int:
    return float_bits(out.bias, out.bias_dtype, expert * out.bias_pitch + channel) if out.bias else i32(0)


@inline
def float_bits(array: Int, dtype: Int, index: Int) -> Int:
    """Load an item of `FLOAT_DTYPES[dtype]`. Converting it would wait for the load, so that comes later."""
    if dtype == 0:
        return i32(load_integer("int32")(array + 4 * index))
    return i32(load_integer("uint16")(array + 2 * index))


@inline
def as_float(dtype: Int, bits: Int) -> Float:
    if dtype == 0:
        return float_of(bits)
    return from_bfloat16(bits) if dtype == 1 else from_float16(bits)


@dataclass(frozen=True)
class GptOssEpilogue(FloatEpilogue):
    """Makes one item of each even channel, which is a gate, and the odd one beside it."""

    channels_per_item: ClassVar = 2

    @device
    def store_token(self, target: Target, token: Int, values: Pair) -> None:
        value = activation(GPT_OSS, sigmoid)(values[0], values[1])
        self.put(target, token, self.packed(value, value), 0, False)


@dataclass(frozen=True)
class Relu2Epilogue(FloatEpilogue):
    """Squares what is positive. It has no gate."""

    @device
    def store(self, target: Target, token: Int, even: Pair, odd: Pair) -> None:
        self.store_token(target, token, _squared(self.finished(target, even)))
        self.store_token(target, token + 1, _squared(self.finished(target, odd)))


@inline
def _squared(values: Pair) -> Pair:
    return tuple(activation(RELU2, sigmoid)(values[i], values[i]) for i in unrolled(2))  # type: ignore


@dataclass(frozen=True)
class SwigluEpilogue(FloatEpilogue):
    """Makes one item of each gate, in the first half of N, and its partner in the second."""

    name: ClassVar = SWIGLU
    halves: ClassVar = 2
    channels_per_item: ClassVar = 2

    @device
    def store(self, target: Target, token: Int, even: Pair, odd: Pair) -> None:
        even, odd = self.finished(target, even), self.finished(target, odd)
        self.store_token(
            target, token, tuple(self.gated(even[i], odd[i], target.half != 0) for i in unrolled(2))
        )

    @device
    def gated(self, even: Float, odd: Float, is_up: bool) -> Float:
        """Finish a channel's even token in the gate's lane, and its odd token in the partner's."""
        other = float_of(from_partner_lane(bits_of(select(is_up, even, odd)), 16))
        return activation(self.name, sigmoid)(select(is_up, other, even), select(is_up, odd, other))


@dataclass(frozen=True)
class GegluEpilogue(SwigluEpilogue):
    name: ClassVar = GEGLU


class IntegerOutput(NamedTuple):
    address: Address
    moduli: Address  # for each expert, a modulus and 2**32 over it


class IntegerTarget(NamedTuple):
    address: Int
    pitch: Int
    rows: Int
    modulus: tuple[Int, Int]


@dataclass(frozen=True)
class IntegerEpilogue:
    """Stores int32 sums as they are, or with `reduces` as bytes under each expert's modulus. N is even."""

    reduces: bool

    params: ClassVar = IntegerOutput
    halves: ClassVar = 1

    @device
    def aim(self, params: Params, work: Work, n_block: Int, thread: Int) -> IntegerTarget:
        out, n, token = params.out, params.problem.n, 2 * (thread & 3)
        size = 1 if self.reduces else 4
        column = own_channels(n, work.n_block + n_block, thread, 1)[0]
        modulus = load_words("global", 2)(out.moduli + 8 * work.expert) if self.reduces else (i32(0), i32(0))
        address = out.address + ((work.row + token) * n + column) * size
        return IntegerTarget(address, n * size, i32(work.rows - token) if column < n else i32(0), modulus)

    @device
    def prepare(self, params: Params, target: IntegerTarget) -> IntegerTarget:
        return target

    @device
    def store(self, target: IntegerTarget, token: Int, even: Pair, odd: Pair) -> None:
        self.store_token(target, token, even)
        self.store_token(target, token + 1, odd)

    @device
    def store_token(self, target: IntegerTarget, token: Int, sums: Pair) -> None:
        address, (p, reciprocal) = target.address + token * target.pitch, target.modulus
        if self.reduces:
            pair = reduce_word(sums[0], p, reciprocal) | reduce_word(sums[1], p, reciprocal) << 8
            store_if_less(2)(address, pair, token, target.rows)
        else:
            store_pair_if_less(address, sums, token, target.rows)
