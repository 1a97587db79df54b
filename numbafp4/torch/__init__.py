"""The products for PyTorch: operators that `torch.compile` and CUDA graphs can hold, and modules.

They are for inference: asking for a gradient through one raises.
"""

from numbafp4.torch.functional import grouped_gemm, linear, moe
from numbafp4.torch.modules import Linear
from numbafp4.torch.weights import Weights

__all__ = ["Linear", "Weights", "grouped_gemm", "linear", "moe"]

# Pickles name a class by its module, and only this one is public.
Linear.__module__ = Weights.__module__ = __name__
