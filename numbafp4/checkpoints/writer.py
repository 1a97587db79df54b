"""Writing a safetensors file a tensor at a time."""

import json
import math
from collections.abc import Mapping
from typing import IO, NamedTuple

import numpy as np

from numbafp4.checkpoints.container import DTYPES, METADATA
from numbafp4.checkpoints.files import MOST_HEADER_BYTES


class Slot(NamedTuple):
    """A tensor that is yet to be written."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


class Writer:
    """Writes the header at once, and then each tensor in any order."""

    def __init__(self, file: IO[bytes], slots: Mapping[str, Slot], metadata: dict[str, str]) -> None:
        self._file, self._offsets, end = file, {}, 0
        # The widest items go first, which aligns them all.
        for name in sorted(slots, key=lambda name: -DTYPES[slots[name].dtype].itemsize):
            self._offsets[name] = (end, end := end + slots[name].nbytes)
        entries = {
            name: {**slot._asdict(), "data_offsets": self._offsets[name]} for name, slot in slots.items()
        }
        header = json.dumps({METADATA: metadata, **entries}, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        if len(header) > MOST_HEADER_BYTES:
            raise ValueError(
                f"the header would take {len(header)} bytes, and the limit is {MOST_HEADER_BYTES}"
            )
        self._start = file.write(len(header).to_bytes(8, "little") + header)

    def write(self, name: str, array: np.ndarray) -> None:
        first, end = self._offsets[name]
        if array.nbytes != end - first:
            raise ValueError(f"{name!r} has {array.nbytes} bytes, but the header has {end - first} for it")
        if array.nbytes:
            self._file.seek(self._start + first)
            self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
