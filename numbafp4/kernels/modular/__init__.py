"""Modular products on a GPU: split into digits, multiply on the tensor cores' main loop, and join."""

import numpy as np

from numbafp4.runtime.kernel import INT64

# The parameters that `described` fills.
MODULUS = (INT64, np.dtype(np.float64), INT64)
