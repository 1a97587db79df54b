"""Hugging Face models on numbafp4's kernels. Importing this teaches transformers `NumbaFp4Config`."""

from numbafp4.transformers.loading import from_pretrained
from numbafp4.transformers.quantizer import NumbaFp4Config

__all__ = ["NumbaFp4Config", "from_pretrained"]

NumbaFp4Config.__module__ = __name__
