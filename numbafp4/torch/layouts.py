"""A *layout* is JSON that says what some tensors of weights hold. Operators and state dicts carry it."""

import dataclasses
import functools
import json
from typing import NamedTuple

import torch
from torch import Tensor

import numbafp4 as nf
from numbafp4.blocking import Blocking, check_block
from numbafp4.calls.plan import prepared_size
from numbafp4.checkpoints.own import describe
from numbafp4.formats import block_format, from_stored


class Stored(NamedTuple):
    """The parts of a QuantizedArray. With no `scales`, `data` is a buffer of prepared weights."""

    data: Tensor
    scales: Tensor | None = None
    global_scale: Tensor | None = None


def layout_of(blocking: Blocking) -> str:
    record = describe(nf.QuantizedArray._maker(blocking, len(blocking.shape) - 1)(None, None))
    return json.dumps(record | ({"bands": blocking.bands} if blocking.bands > 1 else {}))


def layout_tensor(layout: str, device: torch.device | None = None) -> Tensor:
    return torch.tensor(list(layout.encode()), dtype=torch.uint8, device=device)


@functools.lru_cache(maxsize=4096)
def blocking_of(layout: str) -> Blocking:
    record = json.loads(layout)
    format, shape = block_format(from_stored(record["format"])), tuple(record["shape"])
    return Blocking(
        format, shape, check_block(record["block"], format), record["hadamard"], record.get("bands", 1)
    )


def empty_parts(blocking: Blocking, device: torch.device) -> list[Tensor]:
    return [
        torch.zeros(shape, dtype=getattr(torch, dtype.name), device=device) for shape, dtype in blocking.parts
    ]


def as_weights(stored: Stored, layout: str) -> nf.QuantizedArray | nf.PreparedWeights:
    """Check the tensors, and wrap them with no copy."""
    blocking, buffer = blocking_of(layout), stored.data
    if stored.scales is not None:
        options = {"shape": blocking.shape, "block": blocking.block, "hadamard": blocking.hadamard}
        return nf.QuantizedArray(blocking.format, *stored, **options)  # type: ignore[arg-type]
    stacked = dataclasses.replace(blocking, shape=(1, *blocking.shape)[-3:])
    size = prepared_size(stacked, buffer.device.index if buffer.is_cuda else None)
    if buffer.shape != (size,) or buffer.dtype != torch.uint8:
        raise ValueError(
            f"the buffer does not hold weights of {layout} that were prepared on {buffer.device}"
        )
    return nf.PreparedWeights._wrap(blocking.shape, stacked, buffer)
