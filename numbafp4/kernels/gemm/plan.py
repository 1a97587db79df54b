"""Choosing a product's parts, and filling in their params. Every tensor-core kernel starts from this."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.activations import GEGLU, GPT_OSS, RELU2, SWIGLU
from numbafp4.arithmetic.floats import BFLOAT16, FLOAT32
from numbafp4.arithmetic.primitives import ceil_div
from numbafp4.device.ptx.mma import BF16, Multiply
from numbafp4.kernels.gemm import decoders, epilogues
from numbafp4.kernels.gemm.e5m2_decoder import W4A8, NibblesToE5m2
from numbafp4.kernels.gemm.layout import ATOM_K, ATOM_N, FP32_SCALE_SPAN, K_TILE_BYTES, Codes
from numbafp4.kernels.gemm.loaders import Rows
from numbafp4.kernels.gemm.problem import Fp32Scales, Params, Problem
from numbafp4.kernels.gemm.product import Product
from numbafp4.kernels.gemm.scaling import Promotion
from numbafp4.kernels.gemm.transposed import TransposedBytes, TransposedNibbles
from numbafp4.kernels.quant import convert
from numbafp4.runtime.kernel import INT32
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

_X_ALIGNMENT = 16
# Tiles go down this many m_blocks first, given this many rows an expert and bytes of weights a k_tile.
_GROUP_M, _GROUP_M_ROWS, _GROUP_M_BYTES = 8, 1024, 512 << 10
EPILOGUES = {
    None: epilogues.FloatEpilogue,
    GPT_OSS: epilogues.GptOssEpilogue,
    SWIGLU: epilogues.SwigluEpilogue,
    GEGLU: epilogues.GegluEpilogue,
    RELU2: epilogues.Relu2Epilogue,
}


@dataclass(frozen=True)
class Parts:
    """A tensor-core kernel is specialised for these, besides its tile."""

    decoder: decoders.Decoder
    epilogue: Any
    promotion: Promotion | None = None
    has_token_scales: bool = False  # that are applied after the loop along K
    gathers_rows: bool = False
    has_aligned_rows: bool = False  # of 16-bit output, as TMA needs them
    is_token_major: bool = False  # it multiplies as `sm90_blocks` does


class Plan(NamedTuple):
    parts: Parts
    params: Params
    product: Product


def plan_for(queue: Queue, product: Product, own_epilogue: type | None = None) -> Plan:
    """Plan a product, first converting `x` and the bias if the kernels cannot read them as they are."""
    x, layout, groups = product.x, product.layout, product.groups
    if groups and groups.dtype.itemsize < 4:
        groups = convert.contiguous(queue, groups, INT32)
    decoder = decoder_for(layout.codes, x.types, product.is_transposed)
    promotion = None if decoder.uses_bases else _promotion_for(product)
    epilogue, out = _epilogue_for(queue, product, layout.spans == 1 or decoder.uses_bases, own_epilogue)
    parts = Parts(
        decoder, epilogue, promotion, x.factors is not None and x.factors.shape[1] == 1, x.order is not None
    )

    k_tiles, channels = ceil_div(product.k, ATOM_K * decoder.k_atoms), layout.n_blocks * ATOM_N
    problem = Problem(
        groups=groups,
        group_item=item_code(groups.dtype) if groups else 0,
        has_counts=product.has_counts,
        experts=layout.experts,
        rows=product.rows,
        n=product.n,
        n_blocks=layout.n_blocks,
        k_atoms=layout.k_atoms,
        k_tiles=k_tiles,
        group_m=group_m_for(product.rows // layout.experts, layout.n_blocks * decoder.k_tile_bytes),
    )
    scales = Fp32Scales(
        product.fp32_scales or product.weights[layout.fp32_scales_start :,],
        layout.expert_floats,
        channels * (layout.spans > 1),
        x.factors,
        *_steps_of(x.factors),
    )
    if x.types.scale:
        rows = Rows(x.values, k_tiles * K_TILE_BYTES, x.values.shape[-1])
    else:
        rows = _aligned_rows(queue, x.values, BFLOAT16 if x.types == BF16 else x.values.dtype, product.k)
    return Plan(parts, Params(rows, product.weights, problem, scales, out), product)


def decoder_for(codes: Codes, types: Multiply, is_transposed: bool = False) -> decoders.Decoder:
    if is_transposed:
        return TransposedNibbles(codes) if codes.bits == 4 else TransposedBytes(codes)
    if codes.bits != 4:
        return decoders.BytesToBf16(codes) if types == BF16 else decoders.RawBytes(codes, types)
    kinds = {BF16: decoders.NibblesToBf16, W4A8: NibblesToE5m2}
    return kinds.get(types, decoders.RawNibbles)(codes, types)


def item_code(dtype: np.dtype) -> int:
    return -dtype.itemsize if dtype.kind == "i" else dtype.itemsize


def group_m_for(expert_rows: int, k_tile_bytes: int) -> int:
    return _GROUP_M if expert_rows >= _GROUP_M_ROWS and k_tile_bytes >= _GROUP_M_BYTES else 1


def _promotion_for(product: Product) -> Promotion | None:
    types, token_scales = product.x.types, product.x.factors
    by_channel, by_token = product.layout.spans > 1, token_scales is not None and token_scales.shape[1] > 1
    if by_channel or by_token:
        return Promotion(by_channel, by_token, (FP32_SCALE_SPAN // (4 * types.depth)).bit_length() - 1)
    return None if types == BF16 or types.scale or types.is_integer else Promotion()


def _steps_of(scales: DeviceArray | None) -> list[int]:
    axes = zip(scales.shape, scales.byte_strides, strict=True) if scales else [(1, 0)] * 2
    return [stride // 4 * (size > 1) for size, stride in axes]


def _epilogue_for(
    queue: Queue, product: Product, has_channel_scales: bool, own: type | None
) -> tuple[Any, Any]:
    """Return the epilogue and its params."""
    out, bias = product.out, product.bias
    if product.x.types.is_integer:
        return epilogues.IntegerEpilogue(reduces=bias is not None), epilogues.IntegerOutput(out, bias)
    if bias and bias.dtype not in epilogues.FLOAT_DTYPES:
        bias = convert.contiguous(queue, bias, FLOAT32)
    packs_pairs = out.dtype.itemsize == 2 and out.shape[-1] % 2 == 0 and out.pointer % 4 == 0
    epilogue = (own or EPILOGUES[product.activation])(out.dtype, has_channel_scales, packs_pairs)
    bias_dtype = epilogues.FLOAT_DTYPES.index(bias.dtype) if bias else 0
    return epilogue, epilogues.FloatOutput(out, bias, bias_dtype, product.bias_pitch)


def _aligned_rows(queue: Queue, x: DeviceArray, dtype: np.dtype, k: int) -> Rows:
    """Return `x` as loaders can copy it. A row's size is even, since TMA is told of 16-bit items."""
    size = k * dtype.itemsize
    if x.dtype == dtype and size % 2 == 0:
        pitch, step = (size, dtype.itemsize) if x.strides is None else x.strides if x.ndim == 2 else (0, 0)
        if step == dtype.itemsize and pitch >= size and not (x.pointer | pitch) % _X_ALIGNMENT:
            return Rows(x, size, pitch)
    pitch = size + -size % _X_ALIGNMENT
    padded = queue.temporary((x.size // k, pitch // dtype.itemsize), dtype)
    if size % 2:
        queue.fill(padded, 0)
    convert.copy(queue, x, padded)
    return Rows(padded, size + size % 2, pitch)
