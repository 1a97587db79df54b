"""Rotating each run of 16 float32 values in place."""

import functools

import numpy as np

from numbafp4.arithmetic.hadamard import Rotation
from numbafp4.blocking import HADAMARD_SIZE
from numbafp4.compat import import_cuda
from numbafp4.device.specialise import compiled
from numbafp4.kernels.grid import THREADS, blocks_for
from numbafp4.runtime.kernel import INT64, Items, OldKernel, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()


@functools.cache
def rotate_kernel(back: bool) -> OldKernel:
    rotate_run = compiled(Rotation(back).in_place)

    def rotate_runs(values: Items, runs: int) -> None:
        for run in range(cuda.grid(1), runs, cuda.gridsize(1)):
            rotate_run(values, run * HADAMARD_SIZE)

    return OldKernel(f"rotate {back=}", rotate_runs, (pointer_to(np.float32), INT64), THREADS)


def rotate(queue: Queue, values: DeviceArray, back: bool) -> None:
    runs = values.size // HADAMARD_SIZE
    queue.launch(rotate_kernel(back), blocks_for(runs, queue.gpu), values, runs)
