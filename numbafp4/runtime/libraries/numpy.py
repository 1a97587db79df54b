"""NumPy arrays, and anything NumPy can make an array of."""

from typing import Any

import numpy as np

from numbafp4.runtime.libraries.base import Library

_DLPACK_HOST = 1
_WRAPPERS = {
    "__cuda_array_interface__": "torch.as_tensor, cupy.asarray or numba.cuda.as_cuda_array",
    "__dlpack__": "the from_dlpack of NumPy, PyTorch or CuPy",
}


class NumPy(Library):
    name = "NumPy"
    has_host_arrays = True
    has_device_arrays = False

    def view(self, array: Any, name: str) -> np.ndarray:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, whose mask would be ignored: pass {name}.filled(...)")
        try:
            view = np.asarray(array)
        except ValueError as error:
            raise ValueError(f"{name} is not an array: {error}") from None
        return _exchanged(array, name, view) if view.dtype.kind == "O" and not view.ndim else view

    def identify(self, array: Any, values: list[Any]) -> tuple:
        if type(array) is not np.ndarray:
            if not isinstance(array, np.ndarray | np.generic | list | tuple | int | float):
                raise TypeError("it may be costly to convert, so that is done once, with the checks")
            array = self.view(array, "")
        values.append(array)
        return array.shape, array.dtype

    def from_numpy(self, array: np.ndarray) -> np.ndarray:
        return array


def _exchanged(array: Any, name: str, as_object: np.ndarray) -> np.ndarray:
    """Return the memory of an object that offers only an exchange protocol, if that is on the host."""
    if hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] == _DLPACK_HOST:
        return np.from_dlpack(array)
    for protocol, wrapper in _WRAPPERS.items():
        if hasattr(array, protocol):
            raise TypeError(
                f"{name} is a {type(array).__name__}, which offers only {protocol}, so no result "
                f"could be made in its kind: wrap it with {wrapper}"
            )
    return as_object


NUMPY = NumPy()
