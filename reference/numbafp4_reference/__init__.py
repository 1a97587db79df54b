"""Slow, plain NumPy statements of every result of numbafp4. They share no code or tables with it."""

from numbafp4_reference.blocks import Quantized, dequantize, quantize, rotate
from numbafp4_reference.elements import decode, encode
from numbafp4_reference.layouts import pack, swizzle_scales, unpack
from numbafp4_reference.modular import modmatmul
from numbafp4_reference.philox import philox, random_bits
from numbafp4_reference.products import error_bound, grouped_gemm, linear, moe

__all__ = [
    "Quantized",
    "decode",
    "dequantize",
    "encode",
    "error_bound",
    "grouped_gemm",
    "linear",
    "modmatmul",
    "moe",
    "pack",
    "philox",
    "quantize",
    "random_bits",
    "rotate",
    "swizzle_scales",
    "unpack",
]
