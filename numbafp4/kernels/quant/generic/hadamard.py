"""Rotating each run of 16 float32 values in place."""

from typing import Annotated, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.hadamard import Rotation
from numbafp4.blocking import HADAMARD_SIZE
from numbafp4.compat import import_cuda
from numbafp4.kernels.grid import Strided, launch_strided
from numbafp4.runtime.kernel import Items
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()


class Params(NamedTuple):
    values: Annotated[Items, np.float32]
    runs: int64


class Rotate(Rotation, Strided):
    pass


@cuda.jit
def rotate_runs(spec: Rotate, params: Params) -> None:
    for run in range(cuda.grid(1), params.runs, cuda.gridsize(1)):
        spec.in_place(params.values, run * HADAMARD_SIZE)


def rotate(queue: Queue, values: DeviceArray, back: bool) -> None:
    runs = values.size // HADAMARD_SIZE
    launch_strided(queue, rotate_runs, Rotate(back), runs, Params(values, runs))
