"""Single instructions on 32-bit words, for which the typed primitives would compile to several."""

import numpy as np

from numbafp4.arithmetic.floats import MAGNITUDE
from numbafp4.arithmetic.primitives import Float, Int, bits_of, float_of, i32, multiply_wide
from numbafp4.device.ptx.assembly import B32, B64, F32, instruction

_WITH_MAGNITUDE = "{{ .reg .f32 m; abs.f32 m, $2; {} $0, $1, m; }}"


@instruction(_WITH_MAGNITUDE.format("min.f32"), takes=(F32, F32), gives=F32, pure=True)
def clamped_magnitude(limit: Float, x: Float) -> Float:
    """Return `min(limit, |x|)`, which is `limit` for NaN."""
    return abs(x) if abs(x) < limit else np.float32(limit)


@instruction(_WITH_MAGNITUDE.format("max.NaN.f32"), takes=(F32, F32), gives=F32, pure=True)
def larger_magnitude(largest: Float, x: Float) -> Float:
    """Return `max(largest, |x|)`, which is a positive NaN if either is NaN."""
    return float_of(MAGNITUDE) if np.isnan(largest) or np.isnan(x) else max(largest, abs(x))


@instruction(
    "{ .reg .f32 t, n; min.f32 t, $2, $1; neg.f32 n, $1; max.f32 $0, t, n; }",
    takes=(F32, F32),
    gives=F32,
    pure=True,
)
def clamped(limit: Float, x: Float) -> Float:
    """Return `x` within `-limit` and `limit`, which it is for NaN."""
    return max(x, np.float32(-limit)) if x < limit else np.float32(limit)


@instruction("shf.l.wrap.b32 $0, $2, $1, $3;", takes=(B32, F32, B32), gives=B32, pure=True)
def append_top_bits(word: Int, x: Float, count: Int) -> Int:
    """Return `word << count`, with as many of the top bits of `x` below it. The first is its sign."""
    return i32(int(word) << count | (int(bits_of(x)) & 0xFFFFFFFF) >> 32 - count)


@instruction(
    "{ .reg .f32 m; abs.f32 m, $1; fma.rn.sat.f32 $0, m, $2, $3; }",
    takes=(F32, F32, F32),
    gives=F32,
    pure=True,
)
def saturated_line(x: Float, slope: Float, start: Float) -> Float:
    """Return `start + slope * |x|`, rounded once and held to at most 1. `slope` is a power of two."""
    return min(np.float32(start) + np.float32(slope) * abs(x), np.float32(1))


@instruction("dp2a.lo.u32.u32 $0, $2, $3, $1;", takes=(B32, B32, B32), gives=B32, pure=True)
def add_halves(total: Int, word: Int, factors: Int) -> Int:
    """Add the word's low and high half, times the first and the second byte of `factors`."""
    return i32(total + (word & 0xFFFF) * (factors & 0xFF) + (word >> 16 & 0xFFFF) * (factors >> 8 & 0xFF))


@instruction(
    "{ .reg .b64 p; mul.wide.u32 p, $2, $3; mov.b64 {$0, $1}, p; }",
    takes=(B32, B32),
    gives=B32 * 2,
    pure=True,
)
def wide_product(a: Int, b: Int) -> tuple[Int, Int]:
    return multiply_wide(a, b)


@instruction("mad.wide.u32 $0, $2, $3, $1;", takes=(B64, B32, B32), gives=B64, pure=True)
def advanced(address: Int, count: Int, step: Int) -> Int:
    """Return `address + count * step`. The compiler would keep each such product in two registers."""
    return address + count * (step & 0xFFFFFFFF)


@instruction("lop3.b32 $0, $1, $2, $3, 0xCA;", takes=(B32, B32, B32), gives=B32, pure=True)
def select_bits(mask: Int, where_set: Int, elsewhere: Int) -> Int:
    return i32(where_set & mask | elsewhere & ~mask)


@instruction("shf.l.wrap.b32 $0, $1, $1, $2;", takes=(B32, B32), gives=B32, pure=True)
def rotate_left(word: Int, count: Int) -> Int:
    return i32(word << (count & 31) | (word & 0xFFFFFFFF) >> (-count & 31))


@instruction("dp4a.s32.s32 $0, $2, $3, $1;", takes=(B32, B32, B32), gives=B32, pure=True)
def add_bytes(total: Int, word: Int, factors: Int) -> Int:
    """Add each byte of the word times that of `factors`. Both are signed."""
    first, second = np.array([[i32(word)], [i32(factors)]], np.int32).view(np.int8).astype(np.int64)
    return i32(total + first @ second)


@instruction("prmt.b32 $0, $1, $2, $3;", takes=(B32, B32, B32), gives=B32, pure=True)
def permute_bytes(low: Int, high: Int, selector: Int) -> Int:
    """Each nibble of `selector` names one of the 8 bytes; with its top bit set, that byte's sign fills it."""
    source = np.array([i32(low), i32(high)], np.int32).tobytes()
    picks = [(source[selector >> 4 * i & 7], selector >> 4 * i & 8) for i in range(4)]
    return i32(sum((0xFF * (byte >> 7) if fills else byte) << 8 * i for i, (byte, fills) in enumerate(picks)))


@instruction(
    "{ .reg .f32 t; mul.f32 t, $1, 0fBFB8AA3B; ex2.approx.ftz.f32 t, t; add.f32 t, t, 0f3F800000; "
    "rcp.approx.ftz.f32 $0, t; }",
    takes=(F32,),
    gives=F32,
    pure=True,
)
def sigmoid(x: Float) -> Float:
    """Return `1 / (1 + exp(-x))`, to about a part in a million."""
    return np.float32(1 / (1 + np.exp(-np.float64(x))))
