"""Loads and stores by address: 32 bits for shared memory, 64 for global."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.device.ptx.assembly import B32, B64, instruction, register_list
from numbafp4.device.ptx.machine import current_thread

# Numba cannot align dynamic shared memory, so the compiler adds this declaration to a kernel's text.
SHARED_DECLARATION = ".extern .shared .align 1024 .b8 dynamic_shared[];"

_ADDRESS = {"shared": B32, "global": B64}


@instruction("mov.u32 $0, dynamic_shared;", gives=B32, pure=True)
def shared_base() -> Int:
    """Return where the block's dynamic shared memory starts: a multiple of 1024."""
    return 0


def _items(space: str, address: Int, dtype: Any, count: int = 1, writes: bool = False) -> np.ndarray:
    size = np.dtype(dtype).itemsize * count
    if address % size:
        raise ValueError(f"misaligned access of {size} bytes at {address:#x}")
    return current_thread.get().memory(space, int(address), size, writes).view(dtype)


def _vector(words: int) -> str:
    return f".v{words}.b32" if words > 1 else ".b32"


@functools.cache
def load_words(space: str, words: int, ahead: bool = False) -> Callable[[Int], tuple]:
    """Make `load(address)`, which gives a tuple of 1, 2 or 4 words.

    `ahead` brings the 256 bytes around them into L2.
    """
    text = f"ld.{space}{'.L2::256B' * ahead}{_vector(words)} {register_list(0, words)}, [${words}];"

    @instruction(text, takes=(_ADDRESS[space],), gives=B32 * words)
    def load(address: Int) -> tuple:
        return tuple(i32(_items(space, address, np.int32, words)))

    return load


@functools.cache
def store_words(space: str, words: int) -> Callable[[Int, tuple], None]:
    """Make `store(address, words)`, for a tuple of 1, 2 or 4."""
    text = f"st.{space}{_vector(words)} [$0], {register_list(1, words)};"

    @instruction(text, takes=(_ADDRESS[space], B32 * words))
    def store(address: Int, values: tuple) -> None:
        _items(space, address, np.int32, words, writes=True)[:] = [i32(value) for value in values]

    return store


@instruction("st.shared.b16 [$0], $1;", takes=(B32, B32))
def store_shared_half(address: Int, word: Int) -> None:
    _items("shared", address, np.uint16, writes=True)[0] = word & 0xFFFF


@functools.cache
def load_integer(dtype: Any) -> Callable[[Int], Int]:
    """Make `load(address)`, which gives one global item, extended to 64 bits."""
    dtype = np.dtype(dtype)
    letter = "s" if dtype.kind == "i" else "u"

    @instruction(f"ld.global.{letter}{8 * dtype.itemsize} $0, [$1];", takes=(B64,), gives=B64)
    def load(address: Int) -> Int:
        return _items("global", address, dtype).astype(np.int64)[0]

    return load


@functools.cache
def store_if_less(size: int) -> Callable[[Int, Int, Int, Int], None]:
    """Make `store(address, value, a, b)`, which stores a word's low `size` bytes globally if `a < b`.

    The predicate keeps a run of guarded stores free of branches.
    """
    text = f"{{ .reg .pred p; setp.lt.s32 p, $2, $3; @p st.global.b{8 * size} [$0], $1; }}"

    @instruction(text, takes=(B64, B32, B32, B32))
    def store(address: Int, value: Int, a: Int, b: Int) -> None:
        if a < b:
            _items("global", address, f"u{size}")[0] = value & (1 << 8 * size) - 1

    return store


@instruction(
    "{ .reg .pred p; setp.lt.s32 p, $3, $4; @p st.global.v2.b32 [$0], {$1, $2}; }",
    takes=(B64, B32 * 2, B32, B32),
)
def store_pair_if_less(address: Int, words: tuple, a: Int, b: Int) -> None:
    if a < b:
        _items("global", address, np.int32, 2)[:] = words
