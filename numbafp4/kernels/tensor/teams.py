"""Adding up the sums of teams that split K, through shared memory and in a fixed order."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numbafp4.arithmetic.primitives import Int, bits_of, float_of, i32
from numbafp4.device.ptx.memory import load_words, shared_base, store_words
from numbafp4.device.ptx.warp import sync_threads
from numbafp4.device.specialise import inline
from numbafp4.unroll import for_each_group, map_groups

_load, _store = load_words("shared", 4), store_words("shared", 4)
_GROUP_BYTES = 128 * 16


class Role(NamedTuple):
    """Warpgroups with the same `strip` have the same sums, each for its team's share of the lines along K."""

    strip: Int
    team: Int
    thread: Int


@functools.cache
def gather_sums(teams: int, count: int, start: int, are_integers: bool) -> Callable[[tuple, Any], tuple]:
    """After `sums = gather(sums, role)` team 0 holds the `count` totals. `start` is in shared memory."""
    groups, team_bytes = count // 4, count // 4 * _GROUP_BYTES
    word_of = i32 if are_integers else bits_of
    add = inline(
        (lambda total, word: i32(total + word))
        if are_integers
        else lambda total, word: total + float_of(word)
    )

    @inline
    def put(group: Int, sums: Any, address: Int) -> None:
        _store(
            address + group * _GROUP_BYTES,
            (word_of(sums[0]), word_of(sums[1]), word_of(sums[2]), word_of(sums[3])),
        )

    @inline
    def take(group: Int, sums: Any, address: Int) -> tuple:
        a, b, c, d = _load(address + group * _GROUP_BYTES)
        return add(sums[0], a), add(sums[1], b), add(sums[2], c), add(sums[3], d)

    put_all, take_all = for_each_group(put, 4, groups), map_groups(take, 4, groups)

    @inline
    def gather(sums: tuple, role: Any) -> tuple:
        address = i32(shared_base() + start + role.strip * (teams - 1) * team_bytes + 16 * role.thread)
        if role.team:
            put_all(sums, i32(address + (role.team - 1) * team_bytes))
        sync_threads(1 + role.strip, 128 * teams)
        if not role.team:
            for other in range(teams - 1):
                sums = take_all(sums, i32(address + other * team_bytes))
        sync_threads(1 + role.strip, 128 * teams)  # before the next tile's sums overwrite these
        return sums

    @inline
    def alone(sums: tuple, role: Any) -> tuple:
        return sums

    return gather if teams > 1 else alone
