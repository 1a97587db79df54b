"""Finding tiles on the device, run on instruction models, and choosing their shape on the host."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numbafp4.device.ptx.machine import Block, current_thread, run_cluster
from numbafp4.formats import E2M1, E8M0
from numbafp4.kernels.gemm.decoders import NibblesToBf16
from numbafp4.kernels.gemm.epilogues import FloatEpilogue
from numbafp4.kernels.gemm.layout import Codes
from numbafp4.kernels.gemm.plan import Parts, item_code
from numbafp4.kernels.gemm.problem import Problem, Work
from numbafp4.kernels.gemm.sm90_costs import Sizes, choose_tile
from numbafp4.kernels.gemm.sm90_producer import Producer, own_half
from numbafp4.kernels.gemm.sm90_tiles import PROMOTING_TILES, TILES
from numbafp4.runtime.views import DeviceArray
from tests.support import BFLOAT16

PARTS = Parts(NibblesToBf16(Codes(E2M1, E8M0, 32)), FloatEpilogue(BFLOAT16, False, True))


def scheduled(tile, groups, are_counts, rows, n_blocks, blocks, group_m=1):
    """Every tile that the scheduler hands out, as one warp finds them."""
    scheduler = Producer(tile, PARTS).scheduler
    array = DeviceArray(groups.ctypes.data, groups.shape, groups.dtype, 0, groups)
    experts, item = len(groups) - (not are_counts), item_code(groups.dtype)
    problem = Problem(
        array.pointer, item, int(are_counts), experts, rows, 64 * n_blocks, n_blocks, 1, 1, group_m
    )

    def warp():
        (survey, tail), tiles = scheduler.start(problem, blocks, current_thread.get().lane), []
        while (work := scheduler.work(problem, survey, tail, len(tiles))).rows > 0:
            tiles.append(work)
        return tiles

    first, *others = run_cluster([Block(0, blocks, 32, 0, [array.bounds()])], warp)
    assert all(tiles == first for tiles in others)
    return first


@settings(max_examples=25)
@given(
    tile=st.sampled_from(TILES + PROMOTING_TILES),
    counts=st.lists(st.sampled_from([0, 0, 0, 0, 1, 17, 100]), min_size=1, max_size=40),
    n_blocks=st.integers(1, 5),
    group_m=st.sampled_from([1, 3]),
    blocks=st.sampled_from([1, 5, 132]),
    are_counts=st.booleans(),
    dtype=st.sampled_from(["i4", "u4", "i8", "u8"]),
)
def test_tiles_cover_the_output_exactly_once(tile, counts, n_blocks, group_m, blocks, are_counts, dtype):
    groups = np.array(counts if are_counts else np.cumsum([0, *counts]), dtype)
    owners, visits = np.repeat(np.arange(len(counts)), counts), np.zeros((sum(counts), n_blocks), int)
    for expert, row, rows, n_block, width, *_ in scheduled(
        tile, groups, are_counts, sum(counts), n_blocks, blocks, group_m
    ):
        assert rows <= tile.m
        assert 0 < width <= min(tile.n_blocks * tile.cluster, n_blocks - n_block)
        assert owners[row : row + rows].tolist() == [expert] * rows
        visits[row : row + rows, n_block : n_block + width] += 1
    assert (visits == 1).all()


@pytest.mark.parametrize("are_counts", [False, True])
def test_a_few_rows_among_very_many_experts(are_counts):
    counts = np.zeros(1100, np.int32)
    counts[[0, 33, 34, 68, 1099]] = 1, 20, 2, 3, 4
    tiles = scheduled(TILES[0], counts if are_counts else np.cumsum([0, *counts]), are_counts, 30, 1, 1)
    expected = [(0, 0, 1), (33, 1, 16), (33, 17, 4), (34, 21, 2), (68, 23, 3), (1099, 26, 4)]
    assert [work[:3] for work in tiles] == expected


def test_counts_that_add_up_to_too_many_stop_at_the_last_row():
    tiles = scheduled(TILES[0], np.array([3, -1, 40, 5], np.int32), True, rows=10, n_blocks=1, blocks=1)
    assert [work[:3] for work in tiles] == [(0, 0, 3), (2, 3, 7)]


def test_a_group_is_walked_down_its_m_blocks():
    tiles = scheduled(TILES[0], np.array([5 * 16]), True, rows=80, n_blocks=2, blocks=1, group_m=2)
    order = [(work.row // 16, work.n_block) for work in tiles]
    assert order == [(0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (3, 0), (2, 1), (3, 1), (4, 0), (4, 1)]


def test_only_weights_that_one_m_block_reads_are_marked():
    tiles = scheduled(TILES[0], np.array([16, 17, 1]), True, rows=34, n_blocks=1, blocks=1)
    assert [(work.expert, work.is_read_once) for work in tiles] == [(0, 1), (1, 0), (1, 0), (2, 1)]


@pytest.mark.parametrize("n_blocks", [1, 2, 3, 4])
def test_a_pair_of_blocks_shares_out_its_n_blocks(n_blocks):
    work = Work(expert=0, row=0, rows=8, n_block=5, n_blocks=n_blocks, k_start=0, k_end=1, is_read_once=1)
    halves = [run_cluster([Block(index, 4, 1, 0, [])], own_half, work)[0] for index in (2, 3)]
    covered = [n_block for half in halves for n_block in range(half.n_block, half.n_block + half.n_blocks)]
    assert covered == list(range(5, 5 + n_blocks))
    assert 0 <= halves[0].n_blocks - halves[1].n_blocks <= 1


@settings(max_examples=25)
@given(groups=st.lists(st.sampled_from([-(2**63), -1, 0, 3, 20, 2**31, 2**63 - 1]), min_size=2, max_size=35))
@pytest.mark.parametrize("are_counts", [False, True])
def test_wrong_groups_give_tiles_inside_the_arrays(groups, are_counts):
    for work in scheduled(TILES[0], np.array(groups), are_counts, rows=20, n_blocks=1, blocks=3):
        assert 0 <= work.row < work.row + work.rows <= 20
        assert 0 <= work.expert < len(groups) - (not are_counts)


def test_the_tile_grows_with_the_rows_of_an_expert():
    widths = [choose_tile(PARTS, Sizes(32 * rows, 32, 90, 45, 132), False)[0].m for rows in (1, 32, 2048)]
    assert widths[0] < widths[1] < widths[2] >= 192


@pytest.mark.parametrize(("n_blocks", "k_tiles"), [(64, 64), (8, 56), (296, 56), (1, 1), (3, 5)])
def test_an_invariant_products_ranges_do_not_depend_on_its_rows(n_blocks, k_tiles):
    choices = [
        choose_tile(PARTS, Sizes(rows, 1, n_blocks, k_tiles, 132), True) for rows in (1, 40, 200, 9000)
    ]
    (ranges,) = {tile.split_k * splits for tile, splits in choices}
    assert ranges <= k_tiles
