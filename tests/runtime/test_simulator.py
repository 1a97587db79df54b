"""Hazards of Numba's simulator."""

import time
from unittest import mock

import numpy as np
import pytest

import numbafp4 as nf


@pytest.mark.simulator
def test_threads_that_all_create_a_shared_array_at_once():
    def slowly_empty(*arguments):
        time.sleep(0.01)
        return np.empty(*arguments)

    q = nf.quantize(np.ones((6, 40)), "mxfp4")
    with mock.patch(
        "numba.cuda.simulator.kernelapi.np", mock.Mock(wraps=np, byte=np.byte, empty=slowly_empty)
    ):
        assert (nf.linear(np.ones((3, 40)), q, device="cuda") == 40).all()
