"""JAX arrays, eagerly."""

from typing import Any

import jax
import numpy as np

from numbafp4.runtime.libraries.base import Library
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray, View


def _check_dtype(dtype: np.dtype) -> None:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"dtype {dtype} needs JAX's jax_enable_x64 option")


class JAX(Library):
    name = "JAX"
    has_host_arrays = True
    is_immutable = True

    def view(self, array: Any, name: str) -> View:
        if isinstance(array, jax.core.Tracer):
            raise TypeError(f"{name} is being traced by JAX; numbafp4 runs only outside jit, grad and vmap")
        device, *others = array.devices()
        if device.platform == "cpu":
            return np.asarray(array)
        if others or device.platform != "gpu":
            raise ValueError(f"{name} must be on the CPU or on one GPU, not on {array.devices()}")
        if array.dtype.name.startswith(("float4", "float6", "int4", "uint4", "int2", "uint2")):
            raise TypeError(f"{name} has dtype {array.dtype}, which JAX packs in its own way on a GPU")
        pointer = array.block_until_ready().unsafe_buffer_pointer()
        return DeviceArray(pointer, array.shape, array.dtype, device.local_hardware_id, array)

    def from_numpy(self, array: np.ndarray) -> Any:
        _check_dtype(array.dtype)
        return jax.device_put(array, jax.devices("cpu")[0])

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, queue: Queue) -> Any:
        _check_dtype(dtype)
        (device,) = (d for d in jax.local_devices(backend="gpu") if d.local_hardware_id == queue.gpu.ordinal)
        # The copy is certain to be a buffer that nothing else shares, so it may be filled in place.
        return jax.numpy.zeros(shape, dtype, device=device).copy().block_until_ready()


ADAPTER = JAX()
