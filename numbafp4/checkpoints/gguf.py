"""GGUF files, through the gguf package. Blocks mix codes and scales, so weights are copied apart."""

import functools
import struct
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np

from numbafp4.checkpoints.container import mapped
from numbafp4.checkpoints.entries import Entry, Summary, unreadable
from numbafp4.checkpoints.files import MOST_HEADER_BYTES
from numbafp4.quantized import QuantizedArray

_PLAIN = ("F16", "F32", "F64", "I8", "I16", "I32", "I64")
_MOST_ENTRIES = 100_000


class _Reader(gguf.GGUFReader):
    """The package reads past the end of a file, and takes seconds over the words of a vocabulary."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise ValueError("it is truncated, or its header is wrong")
        return super()._get(offset, dtype, count, override_order)

    def _get_str(self, offset: int) -> Any:
        self._skip(offset, gguf.GGUFValueType.STRING, 1)
        return super()._get_str(offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        return self._skip(orig_offs, raw_type, 1) - orig_offs, [], [], [gguf.GGUFValueType.ARRAY]

    def _skip(self, offset: int, kind: int, count: int) -> int:
        memory = self.data.data
        if scalar := self.gguf_scalar_to_np.get(gguf.GGUFValueType(kind)):
            offset, count = offset + count * np.dtype(scalar).itemsize, 0
        for _ in range(count if offset + 8 * count <= MOST_HEADER_BYTES else 0):
            if kind == gguf.GGUFValueType.STRING:
                offset += 8 + struct.unpack_from("<Q", memory, offset)[0]
            else:
                offset = self._skip(offset + 12, *struct.unpack_from("<IQ", memory, offset))
            count -= 1
        if count or offset > MOST_HEADER_BYTES:
            raise ValueError(f"its header is larger than the limit of {MOST_HEADER_BYTES} bytes")
        return offset


def read(paths: list[Path]) -> dict[str, Entry]:
    tensors: dict[Any, Any] = {}
    for path in paths:
        for tensor in _tensors_in(path):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ValueError(f"the tensor {tensor.name!r} is in {path} and in another shard")
    scales = {
        name: name.removesuffix("weight") + "scale"
        for name, t in tensors.items()
        if t.tensor_type.name == "NVFP4"
    }
    joined = set(scales.values())
    return {
        name: _entry(tensor, tensors.get(scales.get(name)))
        for name, tensor in tensors.items()
        if name not in joined
    }


def _tensors_in(path: Path) -> list[Any]:
    try:
        with path.open("rb") as file:
            version, *counts = struct.unpack("<4xIQQ", file.read(24))
        if not version & 0xFFFF:
            raise ValueError("it is big-endian")
        if max(counts) > _MOST_ENTRIES:
            raise ValueError(f"its header claims {max(counts)} entries, and the limit is {_MOST_ENTRIES}")
        with np.errstate(over="raise"):
            reader = _Reader(path)
    except struct.error:
        raise ValueError(f"{path} is not a readable GGUF file: it is truncated") from None
    except (ArithmeticError, LookupError, RecursionError, ValueError) as error:
        raise ValueError(f"{path} is not a readable GGUF file: {error}") from None
    end = 0
    for tensor in sorted(reader.tensors, key=lambda tensor: (tensor.data_offset, tensor.n_bytes)):
        if tensor.data_offset < end:
            raise ValueError(f"{path} is not a readable GGUF file: {tensor.name!r} overlaps another tensor")
        end = tensor.data_offset + tensor.n_bytes
    # The package's own mapping keeps the file open, so nothing may refer to it.
    memory = mapped(path)
    return [
        t._replace(
            data=np.ndarray(t.data.shape, t.data.dtype, memory, t.data_offset),
            shape=np.array(t.shape),
            field=None,
        )
        for t in reader.tensors
    ]


def _entry(tensor: Any, scale: Any) -> Entry:
    kind, shape, data = tensor.tensor_type.name, tuple(tensor.shape.tolist()[::-1]), np.asarray(tensor.data)
    if kind in _PLAIN or kind == "BF16":
        return Entry(lambda: data.view(ml_dtypes.bfloat16) if kind == "BF16" else data)
    if kind not in ("MXFP4", "NVFP4"):
        return unreadable(
            f"it has the GGUF type {kind}, and the only quantised ones known are MXFP4 and NVFP4"
        )
    load = functools.partial(_mxfp4, data) if kind == "MXFP4" else functools.partial(_nvfp4, data, scale)
    return Entry(load, Summary(kind.lower(), shape, tensor.n_bytes + (scale.n_bytes if scale else 0)))


def _blocks(data: np.ndarray, size: int) -> np.ndarray:
    return data.reshape(*data.shape[:-1], data.shape[-1] // size, size)


def _in_order(groups: np.ndarray, rows: tuple[int, ...]) -> np.ndarray:
    """A group's low nibbles are the first half of its codes, and its high nibbles the second."""
    even, odd = groups[..., ::2], groups[..., 1::2]
    pairs = np.concatenate([even & 15 | odd << 4, even >> 4 | odd & 0xF0], axis=-1)
    return pairs.reshape(*rows, np.prod(pairs.shape[len(rows) :]))


def _mxfp4(data: np.ndarray) -> QuantizedArray:
    blocks = _blocks(data, 17)
    return QuantizedArray("mxfp4", _in_order(blocks[..., 1:], data.shape[:-1]), blocks[..., 0].copy())


def _nvfp4(data: np.ndarray, scale: Any) -> QuantizedArray:
    blocks, rows = _blocks(data, 36), data.shape[:-1]
    scales = blocks[..., :4].reshape(*rows, 4 * blocks.shape[-2])
    if (scales == 0xFF).any():
        raise ValueError("it has the scale byte 0xFF, which no E4M3 scale can stand for")
    scales = np.where(scales == 0x7F, 0, scales & 0x7F)  # they are unsigned, and 7F means 0
    multipliers = np.ones(rows[:-1], np.float32)
    if scale is not None:
        if scale.tensor_type.name != "F32" or scale.n_elements not in (1, multipliers.size):
            raise ValueError(f"{scale.name!r} is not one float32 for each matrix")
        multipliers.flat[:] = scale.data
    return QuantizedArray("nvfp4", _in_order(_blocks(blocks[..., 4:], 8), rows), scales, multipliers)
