"""Rounding a matrix a column at a time, and passing each column's error on to the later ones."""

from typing import Any

import numpy as np

from numbafp4.arithmetic.elements import decoder, encoder
from numbafp4.arithmetic.primitives import add, multiply, subtract
from numbafp4.arithmetic.recipes.base import divide_value
from numbafp4.cpu.lanes import LANES, broadcast, load, multiply_add, store
from numbafp4.cpu.loops import specialised
from numbafp4.formats import ElementFormat

# Errors reach the columns of their own panel one by one, and later panels by a matrix product.
_PANEL = 32


@specialised
def _round_panel(element: ElementFormat, inputs: tuple, feedback: Any, errors: Any, codes: Any) -> None:
    (weights, multipliers, carried), rows = inputs, errors.shape[1]
    for column in range(len(errors)):
        for row in range(0, rows, LANES):
            at, count = column * rows + row, rows - row
            extra = load(carried, at, count)
            for earlier in range(column):
                error = load(errors, earlier * rows + row, count)
                extra = multiply_add(error, broadcast(feedback[column, earlier]), extra)
            weight, multiplier = load(weights, at, count), load(multipliers, at, count)
            code = encoder(element)(divide_value(add(weight, extra), multiplier), 0)
            store(codes, at, count, code)
            store(errors, at, count, subtract(weight, multiply(decoder(element)(code), multiplier)))


def round_with_feedback(
    weights: np.ndarray, multipliers: np.ndarray, feedback: np.ndarray, element: ElementFormat
) -> np.ndarray:
    """Return the codes. Each array is float32, and has a *row* for each column of the weights.

    Before column `j` is rounded, it gains `feedback[j, i]` times the error of each earlier column `i`.
    """
    errors, codes = np.empty_like(weights), np.empty(weights.shape, np.uint8)
    for start in range(0, len(weights), _PANEL):
        panel = slice(start, start + _PANEL)
        inputs = weights[panel], multipliers[panel], feedback[panel, :start] @ errors[:start]
        _round_panel(element, inputs, feedback[panel, panel].copy(), errors[panel], codes[panel])
    return codes
