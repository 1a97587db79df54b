"""One block of a modular product on tensor cores: `load(b)`, then `multiply(a, out, adds)` for its rows."""

import math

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
from numbafp4.kernels.modular.split import NIBBLES, ROWS, RUN, SLAB_RUNS, SLABS, Planes, split
from numbafp4.operands import Packed, Weights
from numbafp4.runtime.kernel import INT32, INT64
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray
from numbafp4.schemes import Scheme

DIGITS = Codes(ElementFormat("digit", bits=8, mantissa_bits=7, bias=-6, max_code=0x7F), None, 0)
_BYTE = np.dtype(np.uint8)


def padded(length: int, unit: int) -> int:
    return length + -length % unit


class Engine:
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

    def load(self, b: DeviceArray) -> None:
        raise NotImplementedError

    def multiply(self, a: DeviceArray, out: DeviceArray, adds: bool) -> None:
        raise NotImplementedError


class Int8(Engine):
    """Each residue is an expert of one grouped product, whose epilogue reduces by any modulus of a byte."""

    accumulator = INT32

    def load(self, b: DeviceArray) -> None:
        scheme, (k, n) = self.scheme, b.shape
        self.k, self.n, self.experts = (
            padded(k, K_TILE_BYTES),
            padded(n, ATOM_N),
            scheme.digits // scheme.shifts,
        )
        strips, slabs = self.n // ATOM_N, self.k // ATOM_K
        self.layout = Layout(DIGITS, self.experts, scheme.shifts * strips, scheme.shifts * slabs, 0, 0)
        self.slabs, pitch = self.array("b", (self.layout.nbytes,)), self.layout.n_blocks * SLAB_RUNS
        digit_step = slabs * pitch if scheme.is_crt else strips * SLAB_RUNS
        planes = Planes(SLABS, self.n, self.k, pitch, digit_step, scheme.shifts, slabs * pitch)
        split(self.queue, b.transpose((1, 0)), scheme, planes, self.slabs[HEADER_BYTES:,])

    def multiply(self, a: DeviceArray, out: DeviceArray, adds: bool) -> None:
        scheme, experts, (m, n) = self.scheme, self.experts, out.shape
        x, reduces = self._rows(a), scheme.is_crt or (scheme.digits == 1 and scheme.modulus <= 256)
        if reduces:
            fill_table(self.queue, scheme, m, self.table)
        # The epilogue stores pairs of bytes.
        is_final = (
            reduces
            and scheme.digits == 1
            and not (scheme.is_crt or adds or out.strides or (out.pointer | n) % 2)
        )
        is_final = is_final and out.dtype.itemsize == 1
        shape = (m, n) if is_final else (experts * m, scheme.shifts * self.n)
        sums = (
            out.reinterpret(shape, _BYTE)
            if is_final
            else self.array("sums", shape, _BYTE if reduces else INT32)
        )
        name = "s8" if scheme.alphabet.is_signed else "u8"
        groups, moduli = (
            self.table.counts[:experts,] if experts > 1 else None,
            self.table.moduli if reduces else None,
        )
        product = Product(
            Tokens(x, Multiply(name, name)),
            self.slabs,
            self.layout,
            groups,
            moduli,
            sums,
            *shape,
            x.shape[1],
            None,
        )
        dispatch.launch(self.queue, dispatch.family_for(self.queue.gpu, BFLOAT16), product)
        if not is_final:
            planes = sums.reinterpret((experts, m, self.n) if scheme.is_crt else (m, scheme.digits, self.n))
            join(
                self.queue,
                planes.transpose((1, 0, 2)) if scheme.is_crt else planes,
                scheme,
                self.table,
                out,
                adds,
            )

    def _rows(self, a: DeviceArray) -> DeviceArray:
        scheme, m, runs = self.scheme, a.shape[0], self.k // RUN
        if a.dtype == _BYTE and scheme.digits == 1 and not scheme.alphabet.is_signed and a.strides is None:
            return a  # a byte is a digit, whether or not it is reduced
        rows = self.array("a", (self.experts * m, scheme.shifts * self.k))
        planes = Planes(ROWS, m, self.k, scheme.shifts * runs, m * runs if scheme.is_crt else runs)
        split(self.queue, a, scheme, planes, rows)
        return rows


class Fp4(Engine):
    """Base 13 as an MXFP4 product: each code is half a digit, and each scale is 2."""

    accumulator = FLOAT32

    def load(self, b: DeviceArray) -> None:
        known_answers.require_whole_sums(self.queue, dispatch.multiply)
        (k, self.n), digits = b.shape, self.scheme.digits
        self.k = padded(k, RUN)
        runs = self.k // RUN
        planes = Planes(NIBBLES, self.n, self.k, digits * runs, self.n * digits * runs, digits, runs)
        self.weights = self._split("b", b.transpose((1, 0)), planes, digits * self.n)

    def multiply(self, a: DeviceArray, out: DeviceArray, adds: bool) -> None:
        m, digits, runs = a.shape[0], self.scheme.digits, self.k // RUN
        x = self._split("a", a, Planes(NIBBLES, m, self.k, digits * runs, runs), m)
        sums = self.array("sums", (m, digits * self.n), FLOAT32)
        dispatch.multiply(
            self.queue, x, Weights(self.weights.blocking, self.weights, None), None, sums, BFLOAT16
        )
        join(self.queue, sums.reinterpret((m, digits, self.n)), self.scheme, self.table, out, adds)

    def _split(self, name: str, matrix: DeviceArray, planes: Planes, rows: int) -> Packed:
        blocking = Blocking(MXFP4, (1, rows, self.scheme.digits * self.k), "row", False)
        data, scales = (
            self.array(name, blocking.data_shape),
            self.array(f"{name}'s scales", blocking.scales_shape),
        )
        split(self.queue, matrix, self.scheme, planes, data)
        self.queue.fill(scales, E8M0.bias + 1)
        return Packed(blocking, data, scales)
