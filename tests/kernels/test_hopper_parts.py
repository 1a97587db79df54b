"""The parts of the Hopper kernel that have models, and so run with no GPU."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbafp4_reference as reference
from numbafp4.kernels import slabs
from numbafp4.kernels.hopper import cost, decode, schedule
from numbafp4.kernels.hopper.tile import TILES
from numbafp4.ptx.machine import current_thread
from numbafp4.runtime.views import DeviceArray
from tests.machine import Block
from tests.support import BFLOAT16


def scheduled(tile, groups, are_counts, rows, strips, blocks):
    """Every tile that the scheduler hands out, as one warp finds them."""
    survey, locate = schedule.scheduler(tile.tokens, tile.step, tile.strips)
    array = DeviceArray(groups.ctypes.data, groups.shape, groups.dtype, 0, groups)
    experts = len(groups) - (not are_counts)
    described = schedule.Groups(
        array.pointer, schedule.item_code(groups.dtype), int(are_counts), experts, rows
    )

    def warp():
        plan, tiles = survey(described, strips, blocks, current_thread.get().lane), []
        while (work := locate(described, strips, plan, len(tiles))).rows > 0:
            tiles.append(work)
        return tiles

    first, *others = Block(0, blocks, 32, 0, [array]).run(warp)
    assert all(tiles == first for tiles in others)
    return first


@settings(max_examples=25)
@given(
    tile=st.sampled_from(TILES),
    counts=st.lists(st.sampled_from([0, 0, 0, 0, 1, 17, 100]), min_size=1, max_size=40),
    strips=st.integers(1, 4),
    blocks=st.sampled_from([1, 5, 132]),
    are_counts=st.booleans(),
    dtype=st.sampled_from(["i2", "u2", "i4", "u4", "i8"]),
)
def test_tiles_cover_the_output_exactly_once(tile, counts, strips, blocks, are_counts, dtype):
    groups = np.array(counts if are_counts else np.cumsum([0, *counts]), dtype)
    owners, visits = np.repeat(np.arange(len(counts)), counts), np.zeros((sum(counts), strips), int)
    for expert, row, rows, strip, width, _ in scheduled(
        tile, groups, are_counts, sum(counts), strips, blocks
    ):
        assert rows <= tile.tokens
        assert 0 < width <= min(tile.strips, strips - strip)
        assert owners[row : row + rows].tolist() == [expert] * rows
        visits[row : row + rows, strip : strip + width] += 1
    assert (visits == 1).all()


@settings(max_examples=25)
@given(groups=st.lists(st.sampled_from([-(2**63), -1, 0, 3, 20, 2**31, 2**63 - 1]), min_size=2, max_size=35))
@pytest.mark.parametrize("are_counts", [False, True])
def test_wrong_groups_give_tiles_inside_the_arrays(groups, are_counts):
    for work in scheduled(TILES[0], np.array(groups), are_counts, rows=20, strips=1, blocks=3):
        assert 0 <= work.row < work.row + work.rows <= 20
        assert 0 <= work.expert < len(groups) - (not are_counts)


@pytest.mark.parametrize("large", [False, True])
def test_packed_decoding_of_every_code_under_every_scale(large):
    """The second block of a slab, whose four registers of a fragment alternate between two channels."""
    codes = np.arange(16, dtype=np.uint8)
    pairs = [int(byte) for byte in reference.pack(codes, "e2m1")]
    words = (0, 0, slabs.pack_fragment(*pairs[:4]), slabs.pack_fragment(*pairs[4:]))
    top = 255 if large else slabs.LARGEST_SMALL_SCALE + 1
    for scale in range(top):
        both = np.array([scale, top - 1 - scale])
        stored = slabs.store_scale(both[0]) << 16 | slabs.store_scale(both[1]) << 24
        registers = np.array(decode.block_decoder(1, large)(words, stored), np.int32)
        with np.errstate(over="ignore"):
            expected = (reference.decode(codes, "e2m1") * 2.0 ** (both[codes // 2 % 2] - 127)).astype(
                BFLOAT16
            )
        assert registers.tobytes() == expected.tobytes()


def test_the_tile_grows_with_the_rows_of_an_expert():
    widths = [cost.choose_tile(32 * rows, 32, 5760, 2880, 132).tokens for rows in (1, 32, 2048)]
    assert widths[0] < widths[1] < widths[2] == max(tile.tokens for tile in TILES)
