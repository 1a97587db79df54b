"""The CPU as a `Backend`."""

import dataclasses
import math

import numpy as np

from numbafp4.arithmetic.swizzles import Layout
from numbafp4.backend import quantized
from numbafp4.blocking import Blocking, axis_last
from numbafp4.cpu import dequantize, elements, gemm, modular, moe, packing, quantize, transposed
from numbafp4.formats import ElementFormat
from numbafp4.operands import Compute, Packed, Weights, stacked_products
from numbafp4.rounding import Method, Rounding
from numbafp4.schemes import Shape

Array = np.ndarray


class CpuBackend:
    def temporary(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return np.empty(shape, dtype)

    def copy(self, source: Array, out: Array) -> None:
        out[...] = source

    def encode(
        self, x: Array, element: ElementFormat, rounding: Rounding, saturate: bool, out: Array
    ) -> None:
        if rounding.bits is not None:
            rounding = dataclasses.replace(rounding, bits=np.atleast_1d(rounding.bits))
        elements.encode(np.atleast_1d(x), element, rounding, saturate, np.atleast_1d(out))

    def decode(self, codes: Array, element: ElementFormat, out: Array) -> None:
        elements.decode(np.atleast_1d(codes), element, np.atleast_1d(out))

    def pack(self, codes: Array, element: ElementFormat, out: Array) -> None:
        packing.pack(codes, element, out)

    def unpack(self, data: Array, element: ElementFormat, out: Array) -> None:
        packing.unpack(data, element, out)

    def swizzle(self, scales: Array, layout: Layout, out: Array) -> None:
        if scales.size:
            flat = out.view(np.uint8).reshape(*scales.shape[:-2], -1)
            flat[...] = 0
            flat[..., _positions(layout, *scales.shape[-2:])] = scales.view(np.uint8)

    def unswizzle(self, data: Array, layout: Layout, out: Array) -> None:
        if out.size:
            flat = data.view(np.uint8).reshape(*out.shape[:-2], -1)
            out.view(np.uint8)[...] = flat[..., _positions(layout, *out.shape[-2:])]

    def quantize(self, x: Array, axis: int, method: Method, out: Packed) -> None:
        quantize.quantize(x.transpose(axis_last(axis, x.ndim)), method, out)

    def dequantize(self, q: Packed, axis: int, out: Array) -> None:
        dequantize.dequantize(q[1:], q.blocking, out.transpose(axis_last(axis, out.ndim)))

    def fake_quantize(self, x: Array, axis: int, method: Method, blocking: Blocking, out: Array) -> None:
        self.dequantize(quantized(self, x, axis, method, blocking), axis, out)

    @staticmethod
    def prepared_size(blocking: Blocking) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in blocking.parts)

    def prepare(self, weights: Weights, out: Array) -> None:
        assert isinstance(weights.stored, Packed)
        for target, part in zip(
            Packed.inside(out, weights.blocking).parts, weights.stored.parts, strict=True
        ):
            target[...] = part

    def read_back(self, stored: Packed | Array, out: Packed) -> None:
        assert isinstance(stored, Packed)
        for target, part in zip(out.parts, stored.parts, strict=True):
            target[...] = part

    def multiply(
        self, x: Array | Packed, weights: Weights, groups: Array | None, compute: Compute, out: Array
    ) -> None:
        multiply = transposed.multiply_transposed if weights.is_transposed else gemm.multiply_grouped
        multiply(x, weights, groups, out, compute)

    def multiply_quantizing(
        self, x: Array, method: Method, blocking: Blocking, weights: Weights, out: Array
    ) -> None:
        self.multiply(quantized(self, x, 1, method, blocking), weights, None, Compute(), out)

    def run_experts(
        self,
        x: Array,
        ids: Array,
        shares: Array,
        layers: tuple[Weights, Weights],
        activation: str,
        compute: Compute,
        out: Array,
    ) -> None:
        x, ids, shares, out = (a.reshape(math.prod(a.shape[:-1]), a.shape[-1]) for a in (x, ids, shares, out))
        moe.run_layer(x, ids, shares, *layers, activation, out, compute)

    def pull_back_experts(
        self,
        inputs: tuple[Array, ...],
        layers: tuple[Weights, Weights],
        activation: str,
        compute: Compute,
        outs: tuple[Array, Array],
    ) -> None:
        moe.pull_back(inputs, layers, activation, compute, outs)

    def multiply_modular(
        self, a: Array, b: Array, stack: tuple[int, ...], shape: Shape, modulus: int, method: str, out: Array
    ) -> None:
        if out.size and shape.k:
            modular.multiply(*stacked_products(a, b, out, stack, shape), modulus, method)
        else:
            out.fill(0)


def _positions(layout: Layout, rows: int, columns: int) -> Array:
    return layout.position(np.arange(rows)[:, None], np.arange(columns), rows, columns)
