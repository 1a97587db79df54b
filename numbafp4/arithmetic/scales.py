"""The way back from codes and scales to values."""

import functools
from collections.abc import Callable

from numbafp4.arithmetic.elements import decoder
from numbafp4.arithmetic.floats import saturated
from numbafp4.arithmetic.primitives import Float, Int, bits_of, float_of, multiply
from numbafp4.device.specialise import inline
from numbafp4.formats import BlockFormat, ElementFormat


@inline
def scaled_value(value: Float, multiplier: Float) -> Float:
    return saturated(multiply(value, multiplier), value, multiplier)


@functools.cache
def safe_multiplier(element: ElementFormat) -> int:
    """Return the bits of a magnitude up to which a multiplier needs no saturation, even under a rotation."""
    return int(bits_of(2.0 ** min(124 - element.emax, 127)))


@functools.cache
def multiplier_for(format: BlockFormat) -> Callable[[Int, Float], Float]:
    """Return `multiplier(scale, global_scale)`, for a block's codes. A float32 scale comes as its bits."""
    decode = float_of if format.scale is None else decoder(format.scale)
    has_global_scale = format.has_global_scale

    @inline
    def multiplier(scale: Int, global_scale: Float) -> Float:
        if has_global_scale:
            return scaled_value(decode(scale), global_scale)
        return decode(scale)

    return multiplier
