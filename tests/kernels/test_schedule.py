"""Finding tiles on the device, run on instruction models, and choosing their shape on the host."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numbafp4.device.ptx.machine import current_thread
from numbafp4.formats import E2M1, E8M0
from numbafp4.kernels.gemm.layout import Codes
from numbafp4.kernels.hopper import cost, producer
from numbafp4.kernels.hopper.tile import PROMOTING_TILES, TILES
from numbafp4.kernels.tensor import schedule
from numbafp4.kernels.tensor.variant import Variant
from numbafp4.runtime.views import DeviceArray
from tests.machine import Block
from tests.support import BFLOAT16


def scheduled(tile, groups, are_counts, rows, strips, blocks, panel=1):
    """Every tile that the scheduler hands out, as one warp finds them."""
    survey, locate = schedule.scheduler(tile.tokens, tile.step, tile.strips * tile.blocks)
    array = DeviceArray(groups.ctypes.data, groups.shape, groups.dtype, 0, groups)
    experts = len(groups) - (not are_counts)
    described = schedule.Groups(
        array.pointer, schedule.item_code(groups.dtype), int(are_counts), experts, rows
    )

    def warp():
        plan, tiles = survey(described, strips, blocks, current_thread.get().lane), []
        while (work := locate(described, strips, plan, len(tiles), panel)).rows > 0:
            tiles.append(work)
        return tiles

    first, *others = Block(0, blocks, 32, 0, [array]).run(warp)
    assert all(tiles == first for tiles in others)
    return first


@settings(max_examples=25)
@given(
    tile=st.sampled_from(TILES + PROMOTING_TILES),
    counts=st.lists(st.sampled_from([0, 0, 0, 0, 1, 17, 100]), min_size=1, max_size=40),
    strips=st.integers(1, 5),
    panel=st.sampled_from([1, 3]),
    blocks=st.sampled_from([1, 5, 132]),
    are_counts=st.booleans(),
    dtype=st.sampled_from(["i2", "u2", "i4", "u4", "i8"]),
)
def test_tiles_cover_the_output_exactly_once(tile, counts, strips, panel, blocks, are_counts, dtype):
    groups = np.array(counts if are_counts else np.cumsum([0, *counts]), dtype)
    owners, visits = np.repeat(np.arange(len(counts)), counts), np.zeros((sum(counts), strips), int)
    for expert, row, rows, strip, width, _ in scheduled(
        tile, groups, are_counts, sum(counts), strips, blocks, panel
    ):
        assert rows <= tile.tokens
        assert 0 < width <= min(tile.strips * tile.blocks, strips - strip)
        assert owners[row : row + rows].tolist() == [expert] * rows
        visits[row : row + rows, strip : strip + width] += 1
    assert (visits == 1).all()


def test_a_panel_is_walked_down_its_bands():
    tiles = scheduled(TILES[0], np.array([5 * 16]), True, rows=80, strips=2, blocks=1, panel=2)
    order = [(work.row // 16, work.strip) for work in tiles]
    assert order == [(0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (3, 0), (2, 1), (3, 1), (4, 0), (4, 1)]


def test_only_weights_that_one_band_reads_are_marked():
    tiles = scheduled(TILES[0], np.array([16, 17, 1]), True, rows=34, strips=1, blocks=1)
    assert [(work.expert, work.only_band) for work in tiles] == [(0, 1), (1, 0), (1, 0), (2, 1)]


@pytest.mark.parametrize("strips", [1, 2, 3, 4])
def test_a_pair_of_blocks_shares_out_its_strips(strips):
    work = schedule.Work(expert=0, row=0, rows=8, strip=5, strips=strips, only_band=1)
    halves = [Block(index, 4, 32, 0, []).run(lambda: producer.own_half(work))[0] for index in (2, 3)]
    covered = [strip for half in halves for strip in range(half.strip, half.strip + half.strips)]
    assert covered == list(range(5, 5 + strips))
    assert 0 <= halves[0].strips - halves[1].strips <= 1


@settings(max_examples=25)
@given(groups=st.lists(st.sampled_from([-(2**63), -1, 0, 3, 20, 2**31, 2**63 - 1]), min_size=2, max_size=35))
@pytest.mark.parametrize("are_counts", [False, True])
def test_wrong_groups_give_tiles_inside_the_arrays(groups, are_counts):
    for work in scheduled(TILES[0], np.array(groups), are_counts, rows=20, strips=1, blocks=3):
        assert 0 <= work.row < work.row + work.rows <= 20
        assert 0 <= work.expert < len(groups) - (not are_counts)


def test_the_tile_grows_with_the_rows_of_an_expert():
    variant = Variant(Codes(E2M1, E8M0, 32), BFLOAT16)
    widths = [cost.choose_tile(variant, 32 * rows, 32, 90, 45, 132).tokens for rows in (1, 32, 2048)]
    assert widths[0] < widths[1] < widths[2] == max(tile.tokens for tile in TILES)
