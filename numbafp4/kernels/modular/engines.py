"""An engine multiplies one block of a modular product on tensor cores."""

import math
from abc import ABC, abstractmethod

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT32
from numbafp4.blocking import Blocking
from numbafp4.device.ptx.mma import Multiply
from numbafp4.formats import E8M0, MXFP4, ElementFormat
from numbafp4.kernels import known_answers
from numbafp4.kernels.gemm import dispatch
from numbafp4.kernels.gemm.layout import ATOM_K, ATOM_N, HEADER_BYTES, K_TILE_BYTES, Codes, Layout
from numbafp4.kernels.gemm.product import Product, Tokens
from numbafp4.kernels.modular.join import Table, fill_table, join
from numbafp4.kernels.modular.split import ATOM_RUNS, RUN, ByteAtoms, ByteRows, NibbleRows, Planes, split
from numbafp4.operands import Compute, Packed, Weights
from numbafp4.runtime.kernel import INT32, INT64
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray
from numbafp4.schemes import Scheme

DIGITS = Codes(ElementFormat("digit", bits=8, mantissa_bits=7, bias=-6, max_code=0x7F), None, 0)
_BYTE = np.dtype(np.uint8)


def padded(length: int, unit: int) -> int:
    return length + -length % unit


class Engine(ABC):
    """Its arrays are made at their first use, which is for the largest block, and then used again."""

    accumulator: np.dtype

    def __init__(self, queue: Queue, scheme: Scheme) -> None:
        self.queue, self.scheme = queue, scheme
        self._arrays: dict[str, DeviceArray] = {}
        words = queue.temporary((3, scheme.digits + 1), INT64)
        self.table = Table(words[0,], words[1,], words[2,])

    def array(self, name: str, shape: tuple[int, ...], dtype: np.dtype = _BYTE) -> DeviceArray:
        if name not in self._arrays or self._arrays[name].nbytes < math.prod(shape) * dtype.itemsize:
            self._arrays[name] = self.queue.temporary(shape, dtype)
        return self._arrays[name].reinterpret(shape, dtype)

    @abstractmethod
    def load(self, b: DeviceArray) -> None:
        """Split a block of `b` into the weights that `multiply` then uses."""

    @abstractmethod
    def multiply(self, a: DeviceArray, out: DeviceArray, adds: bool) -> None:
        """Write `a @ b` to `out`, or add it."""


class Int8(Engine):
    """Each residue is an expert of one grouped product, whose epilogue reduces by any modulus of a byte."""

    accumulator = INT32

    def load(self, b: DeviceArray) -> None:
        scheme, (k, n) = self.scheme, b.shape
        self.k, self.n = padded(k, K_TILE_BYTES), padded(n, ATOM_N)
        experts, n_blocks, k_atoms = scheme.digits // scheme.shifts, self.n // ATOM_N, self.k // ATOM_K
        self.layout = Layout(DIGITS, experts, scheme.shifts * n_blocks, scheme.shifts * k_atoms, 0, 0)
        self.weights, pitch = self.array("b", (self.layout.nbytes,)), self.layout.n_blocks * ATOM_RUNS
        digit_step = k_atoms * pitch if scheme.is_crt else n_blocks * ATOM_RUNS
        planes = Planes(self.n, self.k, pitch, digit_step, scheme.shifts, k_atoms * pitch)
        split(self.queue, b.transpose((1, 0)), scheme, ByteAtoms(), planes, self.weights[HEADER_BYTES:,])

    def multiply(self, a: DeviceArray, out: DeviceArray, adds: bool) -> None:
        scheme, experts, (m, n) = self.scheme, self.layout.experts, out.shape
        is_one_byte = scheme.digits == 1 and scheme.modulus <= 256 and not scheme.is_crt
        x, reduces = self._rows(a), is_one_byte or scheme.is_crt
        if reduces:
            fill_table(self.queue, scheme, m, self.table)
        # The epilogue stores pairs of bytes, which may be the result itself.
        if is_one_byte and out.dtype.itemsize == 1 and not (adds or out.strides or (out.pointer | n) % 2):
            self._launch(x, out.reinterpret((m, n), _BYTE))
            return
        sums = self.array("sums", (experts * m, scheme.shifts * self.n), _BYTE if reduces else INT32)
        self._launch(x, sums)
        if scheme.is_crt:
            planes = sums.reinterpret((experts, m, self.n)).transpose((1, 0, 2))
        else:
            planes = sums.reinterpret((m, scheme.digits, self.n))
        join(self.queue, planes, scheme, self.table, out, adds)

    def _launch(self, x: DeviceArray, sums: DeviceArray) -> None:
        name, experts = "s8" if self.scheme.alphabet.is_signed else "u8", self.layout.experts
        groups = self.table.counts[:experts,] if experts > 1 else None
        moduli = self.table.moduli if sums.dtype == _BYTE else None
        tokens, (rows, n), k = Tokens(x, Multiply(name, name)), sums.shape, x.shape[1]
        product = Product(tokens, self.weights, self.layout, groups, moduli, sums, rows, n, k)
        dispatch.launch(self.queue, dispatch.family_for(self.queue.gpu, BFLOAT16), product)

    def _rows(self, a: DeviceArray) -> DeviceArray:
        scheme, m, runs = self.scheme, a.shape[0], self.k // RUN
        if a.dtype == _BYTE and scheme.digits == 1 and not scheme.alphabet.is_signed and a.strides is None:
            return a  # a byte is a digit, whether or not it is reduced
        rows = self.array("a", (self.layout.experts * m, scheme.shifts * self.k))
        planes = Planes(m, self.k, scheme.shifts * runs, m * runs if scheme.is_crt else runs)
        split(self.queue, a, scheme, ByteRows(), planes, rows)
        return rows


class Fp4(Engine):
    """Multiplies base 13 as an MXFP4 product: each code is half a digit, and each scale is 2."""

    accumulator = FLOAT32

    def load(self, b: DeviceArray) -> None:
        known_answers.require_whole_sums(self.queue, dispatch.multiply)
        (k, self.n), digits = b.shape, self.scheme.digits
        self.k = padded(k, RUN)
        runs = self.k // RUN
        planes = Planes(self.n, self.k, digits * runs, self.n * digits * runs, digits, runs)
        packed = self._split("b", b.transpose((1, 0)), planes, digits * self.n)
        self.weights = Weights(packed.blocking, packed, None)

    def multiply(self, a: DeviceArray, out: DeviceArray, adds: bool) -> None:
        m, digits, runs = a.shape[0], self.scheme.digits, self.k // RUN
        x = self._split("a", a, Planes(m, self.k, digits * runs, runs), m)
        sums = self.array("sums", (m, digits * self.n), FLOAT32)
        dispatch.multiply(self.queue, x, self.weights, None, sums, Compute())
        join(self.queue, sums.reinterpret((m, digits, self.n)), self.scheme, self.table, out, adds)

    def _split(self, name: str, matrix: DeviceArray, planes: Planes, rows: int) -> Packed:
        blocking = Blocking(MXFP4, (1, rows, self.scheme.digits * self.k), "row", False)
        data = self.array(name, blocking.data_shape)
        scales = self.array(f"{name}'s scales", blocking.scales_shape)
        split(self.queue, matrix, self.scheme, NibbleRows(), planes, data)
        self.queue.fill(scales, E8M0.bias + 1)
        return Packed(blocking, data, scales)
