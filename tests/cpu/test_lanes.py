"""Vectors' partial loads and stores, and their sums."""

import numba
import numpy as np
import pytest

from numbafp4.cpu.lanes import LANES, add_lane_sums, load, store
from numbafp4.device.specialise import inline, unrolled


@pytest.mark.parametrize("count", [1, 2, 4])
def test_sums_of_lanes_are_rounded_in_the_order_of_halves(count, rng):
    @inline
    def add_rows(totals, rows):
        add_lane_sums(totals, 1, tuple(load(rows, i * LANES, LANES) for i in unrolled(count)))

    rows = (rng.standard_normal((count, LANES)) * 2.0 ** rng.integers(0, 12, (count, LANES))).astype("f4")
    totals, sums = np.ones(count + 2, np.float32), rows
    numba.njit(lambda totals, rows: add_rows(totals, rows))(totals, rows)
    while sums.shape[1] > 1:
        sums = np.add(*np.hsplit(sums, 2))
    assert totals.tolist() == [1, *(sums[:, 0] + 1).tolist(), 1]


@pytest.mark.parametrize(("source", "target"), [("u1", "u2"), ("u2", "u1"), ("i4", "i4"), ("f4", "f8")])
def test_a_partial_access_touches_only_its_own_items(source, target):
    @numba.njit
    def copy(items, padded, partial, count):
        store(padded, 0, LANES, load(items, 1, count))
        store(partial, 1, count, load(items, 1, LANES))

    items = np.arange(1, LANES + 2, dtype=source)
    for count in range(LANES + 1):
        padded, partial = np.full(LANES, 99, target), np.full(LANES + 2, 99, target)
        copy(items, padded, partial, count)
        assert padded.tolist() == [*range(2, count + 2), *[0] * (LANES - count)]
        assert partial.tolist() == [99, *range(2, count + 2), *[99] * (LANES + 1 - count)]
