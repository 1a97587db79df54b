"""A GPU as a `Backend`. It uploads the operands that are on the host, and queues the kernels."""

import dataclasses

import numpy as np

from numbafp4.arithmetic.swizzles import Layout
from numbafp4.backend import quantized
from numbafp4.blocking import Blocking, axis_last
from numbafp4.formats import ElementFormat
from numbafp4.kernels import moe
from numbafp4.kernels.gemm import dispatch, repack
from numbafp4.kernels.gemm.product import Tokens
from numbafp4.kernels.gemm.read_back import read_back
from numbafp4.kernels.modular import product as modular
from numbafp4.kernels.moe.backward import pull_back
from numbafp4.kernels.quant import casts, convert
from numbafp4.kernels.quant.generic import packing, swizzle
from numbafp4.operands import Compute, Packed, Weights, stacked_products
from numbafp4.rounding import Method, Rounding
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray, View
from numbafp4.schemes import Shape


class GpuBackend:
    def __init__(self, queue: Queue) -> None:
        self.queue, self._resident = queue, queue.resident

    def temporary(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        return self.queue.temporary(shape, dtype)

    def copy(self, source: View, out: DeviceArray) -> None:
        convert.copy(self.queue, self._resident(source), out)

    def encode(
        self, x: View, element: ElementFormat, rounding: Rounding, saturate: bool, out: DeviceArray
    ) -> None:
        casts.encode(self.queue, self._resident(x), element, self._resident_bits(rounding), saturate, out)

    def decode(self, codes: View, element: ElementFormat, out: DeviceArray) -> None:
        casts.decode(self.queue, self._resident_bytes(codes), element, out)

    def pack(self, codes: View, element: ElementFormat, out: DeviceArray) -> None:
        packing.pack(self.queue, self._resident_bytes(codes), element, out)

    def unpack(self, data: View, element: ElementFormat, out: DeviceArray) -> None:
        packing.unpack(self.queue, self._resident_bytes(data), element, out)

    def swizzle(self, scales: View, layout: Layout, out: DeviceArray) -> None:
        swizzle.rearrange(self.queue, self._resident(scales), out, layout, to_swizzled=True)

    def unswizzle(self, data: View, layout: Layout, out: DeviceArray) -> None:
        swizzle.rearrange(self.queue, out, self._resident(data), layout, to_swizzled=False)

    def quantize(self, x: View, axis: int, method: Method, out: Packed) -> None:
        casts.quantize(self.queue, self._block_axis_last(x, axis), self._resident_method(method), out)

    def dequantize(self, q: Packed, axis: int, out: DeviceArray) -> None:
        casts.dequantize(self.queue, self._resident_parts(q), axis, out)

    def fake_quantize(self, x: View, axis: int, method: Method, blocking: Blocking, out: DeviceArray) -> None:
        x, method = self._resident(x), self._resident_method(method)
        source, target = self._block_axis_last(x, axis), self._block_axis_last(out, axis)
        if not casts.fake_quantize(self.queue, source, method, blocking, target):
            self.dequantize(quantized(self, x, axis, method, blocking), axis, out)

    @staticmethod
    def prepared_size(blocking: Blocking) -> int:
        return repack.size_of(blocking)

    def prepare(self, weights: Weights, out: DeviceArray) -> None:
        stored = weights.with_expert_axis().stored
        assert isinstance(stored, Packed)
        repack.repack(self.queue, stored, out)

    def read_back(self, stored: Packed | View, out: Packed) -> None:
        assert isinstance(stored, DeviceArray)
        read_back(self.queue, stored, out)

    def multiply(
        self,
        x: View | Packed,
        weights: Weights,
        groups: View | None,
        compute: Compute,
        out: DeviceArray,
    ) -> None:
        weights = weights.with_expert_axis()
        if isinstance(x, np.ndarray):
            assert not isinstance(groups, DeviceArray)
            dispatch.multiply_from_host(self.queue, x, weights, groups, out, compute)
        else:
            x = self._resident_parts(x) if isinstance(x, Packed) else x
            dispatch.multiply(self.queue, x, weights, groups, out, compute)

    def multiply_quantizing(
        self, x: View, method: Method, blocking: Blocking, weights: Weights, out: DeviceArray
    ) -> None:
        x, method, weights = self._resident(x), self._resident_method(method), weights.with_expert_axis()
        is_decoded = dispatch.decodes_tokens(self.queue.gpu, blocking, weights)
        if is_decoded and (found := casts.in_bfloat16(self.queue, x, method, blocking)):
            dispatch.multiply(self.queue, Tokens(found[0], factors=found[1]), weights, None, out, Compute())
        else:
            self.multiply(quantized(self, x, 1, method, blocking), weights, None, Compute(), out)

    def run_experts(
        self,
        x: View,
        ids: View,
        shares: View,
        layers: tuple[Weights, Weights],
        activation: str,
        compute: Compute,
        out: DeviceArray,
    ) -> None:
        x, ids, shares = map(self._resident, (x, ids, shares))
        moe.run_layer(self.queue, x, ids, shares, *layers, activation, out, compute)

    def pull_back_experts(
        self,
        inputs: tuple[View, ...],
        layers: tuple[Weights, Weights],
        activation: str,
        compute: Compute,
        outs: tuple[DeviceArray, DeviceArray],
    ) -> None:
        pull_back(self.queue, tuple(map(self._resident, inputs)), layers, activation, compute, outs)

    def multiply_modular(
        self,
        a: View,
        b: View,
        stack: tuple[int, ...],
        shape: Shape,
        modulus: int,
        method: str,
        out: DeviceArray,
    ) -> None:
        if out.size and shape.k:
            a, b = (modular.readable(self.queue, self._resident(array)) for array in (a, b))
            modular.multiply(self.queue, *stacked_products(a, b, out, stack, shape), modulus, method)
        else:
            self.queue.fill(out, 0)

    def _resident_bytes(self, codes: View) -> DeviceArray:
        return self._resident(codes.astype(np.uint8, copy=False) if isinstance(codes, np.ndarray) else codes)

    def _resident_parts(self, q: Packed) -> Packed:
        return Packed(q.blocking, *map(self._resident, q.parts))

    def _block_axis_last(self, x: View, axis: int) -> DeviceArray:
        return self._resident(x).transpose(axis_last(axis, x.ndim))

    def _resident_bits(self, rounding: Rounding) -> Rounding:
        bits, skip = (
            None if view is None else self._resident(view) for view in (rounding.bits, rounding.skip)
        )
        return dataclasses.replace(rounding, bits=bits and convert.contiguous(self.queue, bits), skip=skip)

    def _resident_method(self, method: Method) -> Method:
        importance = None if method.importance is None else self._resident(method.importance)
        return method._replace(rounding=self._resident_bits(method.rounding), importance=importance)
