"""What a checkpoint holds under one name."""

from collections.abc import Callable
from typing import NamedTuple, NoReturn

import numpy as np

from numbafp4.quantized import QuantizedArray

Value = np.ndarray | QuantizedArray


class Summary(NamedTuple):
    format: str
    shape: tuple[int, ...]
    nbytes: int


class Entry(NamedTuple):
    """`load` raises ValueError with the reason. Where it would copy, the other fields spare that."""

    load: Callable[[], Value]
    summary: Summary | None = None
    outline: Callable[[], Value] | None = None  # gives a value like it in all but its numbers
    is_module: bool = False  # it is [..., N, K] as a module of ours held it, however the model's own lies

    def summarise(self) -> Summary:
        if self.summary:
            return self.summary
        value = (self.outline or self.load)()
        name = value.format.name if isinstance(value, QuantizedArray) else value.dtype.name
        return Summary(name, value.shape, value.nbytes)


def unreadable(reason: str) -> Entry:
    def fail() -> NoReturn:
        raise ValueError(reason)

    return Entry(fail)
