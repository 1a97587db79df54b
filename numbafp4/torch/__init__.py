"""Quantised layers and models for PyTorch, and operators that `torch.compile` and CUDA graphs can hold.

Their weights are frozen, and everything else that they take has a gradient. `convert_for_training` keeps
a model's float weights instead, and quantises its products.
"""

from numbafp4.torch.experts import Experts
from numbafp4.torch.fake import fake_quantize
from numbafp4.torch.functional import grouped_gemm, linear, moe
from numbafp4.torch.models import quantize_model, warm_up
from numbafp4.torch.modules import Linear
from numbafp4.torch.recipes import Operand, Recipe
from numbafp4.torch.training import convert_for_training
from numbafp4.torch.weights import Weights

__all__ = [
    "Experts",
    "Linear",
    "Operand",
    "Recipe",
    "Weights",
    "convert_for_training",
    "fake_quantize",
    "grouped_gemm",
    "linear",
    "moe",
    "quantize_model",
    "warm_up",
]

# Pickles name a class by its module, and only this one is public.
Experts.__module__ = Linear.__module__ = Weights.__module__ = Operand.__module__ = Recipe.__module__ = (
    __name__
)
