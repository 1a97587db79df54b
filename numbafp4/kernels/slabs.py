"""The layout of prepared MXFP4 weights, which every GPU kernel and tile reads.

A buffer is a header and then slabs of 64 channels x 64 of K, ordered by expert, then along K, then
along N. A *strip* is the 64 channels of a slab, so any run of strips at one K is a single copy.

A slab holds 512 words of codes and 32 of scales, in the order of the tensor cores' A operand.
Thread `t` of 128 owns words `4t` to `4t + 3`, one for each 16 of K, and channels `2 * (t // 4)`
and the next. The four registers of a fragment are two codes each, neighbours along K:

    register   0        1            2        3
    channel    first    second       first    second
    K          2 (t % 4) and next    8 further on

A code whose sign is at bit 15 and whose other bits are at 8 to 6 is a bfloat16 worth its value times
2**-126. Each half of a word is arranged so that nine shifts and masks put all four registers there
(`s` sign, `e` exponent, `m` mantissa; the sign of register 2 belongs to the other half):

    bit        15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0
    register    0  3  3  2  2  2  1  0  0  0  3  3  2  1  1  1
    field       s  e  s  e  e  m  s  e  e  m  e  m  s  e  e  m

Word `t // 4` of the scales holds four bytes: both channels' for the first 32 of K, then for the second.
"""

from numbafp4.arithmetic.primitives import Int, i32, select
from numbafp4.compat import inline

STRIP = 64
SLAB_K = 64
CODE_BYTES = 2048
SLAB_BYTES = CODE_BYTES + 128
# Its first word is 1 if any scale is large, so that kernels need not ask of every scale.
HEADER_BYTES = 128

# A scale byte up to this is stored plus 126: as a bfloat16's exponent, the one factor that turns a
# placed code into the weight. A *large* scale has no such factor, and wraps round to below 126.
LARGEST_SMALL_SCALE = 128
SCALE_OFFSET = 126
# Stored as it is over zero codes, because zero times infinity is NaN.
NAN_SCALE = 0xFF

_FIELDS, _TOP_EXPONENT = 0x81C081C0, 0x01000100


def strips_of(n: int) -> int:
    return -(-n // STRIP)


def slabs_of(k: int) -> int:
    return -(-k // SLAB_K)


def buffer_bytes(experts: int, n: int, k: int) -> int:
    return HEADER_BYTES + experts * slabs_of(k) * strips_of(n) * SLAB_BYTES


@inline
def store_scale(scale: Int) -> Int:
    return i32(select(scale == NAN_SCALE, NAN_SCALE, (scale + SCALE_OFFSET) % 255))


@inline
def load_scale(stored: Int) -> Int:
    return i32(select(stored == NAN_SCALE, NAN_SCALE, (stored + 255 - SCALE_OFFSET) % 255))


@inline
def _spread(pair: Int) -> Int:
    """A byte's two codes, each as register 0 holds it."""
    codes = (pair & 0xF) | (pair & 0xF0) << 12
    return (codes & 0x00080008) << 12 | (codes & 0x00070007) << 6


@inline
def pack_fragment(pair0: Int, pair1: Int, pair2: Int, pair3: Int) -> Int:
    """The word for four bytes of packed codes, one to a register."""
    last = _spread(pair3)
    scattered = (last & ~_TOP_EXPONENT) >> 2 | (last & _TOP_EXPONENT) << 6
    return i32(_spread(pair0) | _spread(pair1) >> 6 | _rotated_right(_spread(pair2), 28) | scattered)


@inline
def unpack_fragment(word: Int) -> tuple[Int, Int, Int, Int]:
    """Four registers of two bfloat16, each worth its code's value times 2**-126."""
    last = (word << 2) & (_FIELDS ^ _TOP_EXPONENT) | (word >> 6) & _TOP_EXPONENT
    return i32(word & _FIELDS), i32((word << 6) & _FIELDS), i32(_rotated_right(word, 4) & _FIELDS), i32(last)


@inline
def _rotated_right(word: Int, distance: int) -> Int:
    return i32((word & 0xFFFFFFFF) >> distance | word << 32 - distance)


@inline
def code_in(register: Int, half: Int) -> Int:
    """The E2M1 code in one half of an unpacked register."""
    placed = register >> 16 * half
    return i32((placed >> 12) & 8 | (placed >> 6) & 7)
