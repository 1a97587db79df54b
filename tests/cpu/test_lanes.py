"""Vectors are reduced by halves, however many are reduced at once."""

import numba
import numpy as np
import pytest

from numbafp4.cpu.lanes import LANES, add_lane_sums, load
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
