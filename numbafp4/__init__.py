"""FP8 and FP4 quantisation and matrix products, on the CPU and on NVIDIA GPUs."""

from numbafp4.checkpoints.checkpoint import open_checkpoint
from numbafp4.checkpoints.export import export_checkpoint
from numbafp4.checkpoints.own import save_checkpoint
from numbafp4.formats import BlockFormat, ElementFormat, get_format
from numbafp4.ops.arrays import concatenate
from numbafp4.ops.blocks import dequantize, fake_quantize, quantize, stack
from numbafp4.ops.comparison import compare
from numbafp4.ops.digits import DigitScheme
from numbafp4.ops.elements import decode, encode, pack, unpack
from numbafp4.ops.gptq import gptq
from numbafp4.ops.modular import modmatmul
from numbafp4.ops.moe import moe
from numbafp4.ops.products import grouped_gemm, linear
from numbafp4.ops.swizzle import swizzle_scales, unswizzle_scales
from numbafp4.ops.warm_up import warm_up
from numbafp4.ops.weights import prepare
from numbafp4.quantized import PreparedWeights, QuantizedArray

__version__ = "0.1.0"

__all__ = [
    "BlockFormat",
    "DigitScheme",
    "ElementFormat",
    "PreparedWeights",
    "QuantizedArray",
    "compare",
    "concatenate",
    "decode",
    "dequantize",
    "encode",
    "export_checkpoint",
    "fake_quantize",
    "get_format",
    "gptq",
    "grouped_gemm",
    "linear",
    "modmatmul",
    "moe",
    "open_checkpoint",
    "pack",
    "prepare",
    "quantize",
    "save_checkpoint",
    "stack",
    "swizzle_scales",
    "unpack",
    "unswizzle_scales",
    "warm_up",
]
