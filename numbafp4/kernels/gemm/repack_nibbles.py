"""Rearranging whole atoms of 4-bit codes at memory speed. A thread takes two channels of an atom."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import int32

from numbafp4.arithmetic.primitives import Int, bits_of, ceil_div, float_of, i32, multiply, select
from numbafp4.compat import import_cuda
from numbafp4.device.ptx.memory import load_integer, load_words, store_words
from numbafp4.device.ptx.warp import block_index, thread_index
from numbafp4.device.specialise import device, unrolled
from numbafp4.formats import E4M3, E8M0
from numbafp4.kernels.gemm.layout import ATOM_K, ATOM_N, HEADER_BYTES, WARP_N, Codes, Layout, pack_word
from numbafp4.kernels.grid import Overlap, udiv
from numbafp4.kernels.quant.vectorized.transfer import Span
from numbafp4.operands import Packed
from numbafp4.runtime.kernel import Address, Kernel, LaunchConfig
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

# A block takes an n_block of this many atoms, so that each warp reads 128 bytes of each of its rows.
_THREADS, _K_ATOMS = 128, 4
_ROW = Span(ATOM_K // 2)


class Params(NamedTuple):
    data: Address
    scales: Address
    global_scales: Address
    header: Address
    atoms: Address
    fp32_scales: Address
    n_blocks: int32
    k_atoms: int32
    band_rows: int32


@cuda.jit
def repack_atoms(spec: "RepackAtoms", params: Params) -> None:
    spec.overlap.wait()
    codes, thread, steps = spec.codes, thread_index(), udiv(params.k_atoms + _K_ATOMS - 1, _K_ATOMS)
    line, fragment, pair = udiv(block_index(), steps), thread >> 5, thread & 7
    k_atom, expert = (
        (block_index() - line * steps) * _K_ATOMS + (thread >> 3 & 3),
        udiv(line, params.n_blocks),
    )
    if not codes.may_have_special_values and block_index() == 0 and thread < HEADER_BYTES // 4:
        store_words("global", 1)(params.header + 4 * thread, (i32(0),))
    if k_atom >= params.k_atoms:
        return
    row = line * ATOM_N + fragment * WARP_N + 2 * pair
    first, first_scales = spec.load(params, row * params.k_atoms + k_atom)
    second, second_scales = spec.load(params, (row + 1) * params.k_atoms + k_atom)
    atom = (expert * params.k_atoms + k_atom - expert) * params.n_blocks + line
    target = params.atoms + atom * codes.atom_bytes + fragment * codes.fragment_bytes
    for lane in unrolled(4):
        words = tuple(spec.word(first, second, i % 2 * 4 + i // 2, 8 * lane) for i in unrolled(4))
        store_words("global", 4)(target + 64 * pair + 16 * lane, words)
    stored = tuple(
        spec.scale_word(params, first_scales, second_scales, 16 * i) for i in unrolled(codes.scale_words)
    )
    store_words("global", codes.scale_words)(target + codes.code_bytes + 4 * codes.scale_words * pair, stored)
    if spec.has_global_scale and k_atom == 0:
        for i in unrolled(2):
            shared = load_words("global", 1)(params.global_scales + 4 * udiv(row + i, params.band_rows))[0]
            scale = multiply(float_of(shared), spec.shortfall)
            store_words("global", 1)(params.fp32_scales + 4 * (row + i), (bits_of(scale),))


@dataclass(frozen=True)
class RepackAtoms:
    codes: Codes
    has_global_scale: bool
    overlap: Overlap

    @property
    def launch_config(self) -> LaunchConfig:
        return LaunchConfig(_THREADS, uses_pdl=self.overlap.uses_pdl)

    @property
    def shortfall(self) -> np.float32:
        return np.float32(self.codes.shortfall)

    @device
    def load(self, params: Params, index: Int) -> tuple[tuple, Int]:
        """Return a channel's eight words of codes in an atom, and a word of its scales."""
        blocks, words = ATOM_K // self.codes.block, _ROW.load(params.data + index * _ROW.nbytes)
        scales = i32(load_integer(f"uint{8 * blocks}")(params.scales + index * blocks))
        return tuple(self.signed(words[i], scales >> i * blocks // 8 * 8 & 0xFF) for i in unrolled(8)), scales

    @device
    def signed(self, word: Int, scale: Int) -> Int:
        """A stored scale has no sign and is never zero, so the codes take those on."""
        if self.codes.scale == E4M3:
            is_void = (scale & 0x7F == 0) | (scale & 0x7F == 0x7F)
            return i32(select(is_void, 0, word ^ (scale >> 7) * 0x88888888))
        return i32(select(scale == 0xFF, 0, word))

    @device
    def word(self, first: tuple, second: tuple, index: int, shift: Int) -> Int:
        """Join a byte from each of both channels' two steps."""
        return pack_word(
            first[index] >> shift,
            first[index + 2] >> shift,
            second[index] >> shift,
            second[index + 2] >> shift,
        )

    @device
    def scale_word(self, params: Params, first: Int, second: Int, shift: int) -> Int:
        word = i32(0)
        for i in unrolled(4):
            scale = i32(select(i & 1, second, first) >> shift + 8 * (i >> 1) & 0xFF)
            if self.codes.scale == E8M0 and scale + self.codes.placement >= 0xFF:
                store_words("global", 1)(params.header, (i32(1),))
            word = i32(word | self.codes.store_scale(scale) << 8 * i)
        return word


def can_serve(packed: Packed, codes: Codes) -> bool:
    """The parts must be contiguous."""
    blocking, (experts, n, k) = packed.blocking, packed.blocking.shape
    is_usual = (
        codes.element.bits == codes.bits == 4 and codes.folded and blocking.block_columns == codes.block
    )
    is_whole = n % ATOM_N == k % ATOM_K == 0 and 0 < experts * n < 1 << 31 and k
    return bool(is_usual and is_whole and not (packed.data.pointer | packed.scales.pointer) % 16)


def repack(queue: Queue, packed: Packed, layout: Layout, targets: tuple[DeviceArray, ...]) -> None:
    """The `targets` are the header, and these experts' atoms and fp32 scales."""
    blocking = packed.blocking
    spec = RepackAtoms(layout.codes, blocking.format.has_global_scale, Overlap.on(queue.gpu.architecture))
    sizes = layout.n_blocks, layout.k_atoms, blocking.band_rows
    blocks = blocking.matrices * layout.n_blocks * ceil_div(layout.k_atoms, _K_ATOMS)
    queue.launch(Kernel(repack_atoms, spec), blocks, Params._make((*packed[1:], *targets, *sizes)))
