"""NumPy arrays, and anything NumPy can make an array of."""

from typing import Any

import numpy as np

from numbafp4.runtime.libraries.base import Library


class NumPy(Library):
    name = "NumPy"
    has_host_arrays = True
    has_device_arrays = False

    def view(self, array: Any, name: str) -> np.ndarray:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, whose mask would be ignored: pass {name}.filled(...)")
        try:
            return np.asarray(array)
        except ValueError as error:
            raise ValueError(f"{name} is not an array: {error}") from None

    def identify(self, array: Any, values: list[Any]) -> tuple:
        if type(array) is not np.ndarray:
            if not isinstance(array, np.ndarray | np.generic | list | tuple | int | float):
                raise TypeError("it may be costly to convert, so that is done once, with the checks")
            array = self.view(array, "")
        values.append(array)
        return array.shape, array.dtype

    def from_numpy(self, array: np.ndarray) -> np.ndarray:
        return array


NUMPY = NumPy()
