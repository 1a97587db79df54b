"""A SIMD vector for compiled CPU loops, on which operators and the arithmetic primitives work.

So the same source serves one value or a vector of them, and speed does not hang on LLVM's
auto-vectoriser. Integer lanes are 32-bit and wrap.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from numbafp4.arithmetic import primitives
from numbafp4.formats import ElementFormat


def _has_feature(name: str) -> bool:
    features = numba.config.CPU_FEATURES
    if features is None:
        features = (
            binding.get_host_cpu_features().flatten()
            if binding.get_process_triple().startswith("x86")
            else ""
        )
    return f"+{name}" in features.split(",")


LANES = 16 if _has_feature("avx512f") else 8
# How many of these vectors fit in registers, on AVX-512 and on AVX2 or NEON.
REGISTERS = 32 if LANES == 16 else 16
HAS_LOOK_UP, HAS_HALVES = _has_feature("avx2"), _has_feature("f16c")

_I8, _I32 = ir.IntType(8), ir.IntType(32)


class Lanes(types.Type):
    def __init__(self, item: Any) -> None:
        self.item = item
        super().__init__(f"Lanes({item} x {LANES})")


INTS, FLOATS, MASK = Lanes(types.int32), Lanes(types.float32), Lanes(types.boolean)


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, _vector(manager.lookup(kind.item).get_value_type()))


def _vector(item: Any, count: int = LANES) -> Any:
    return ir.VectorType(item, count)


def _splat(builder: Any, scalar: Any) -> Any:
    single = builder.insert_element(_vector(scalar.type)(ir.Undefined), scalar, _I32(0))
    return builder.shuffle_vector(single, single, _vector(_I32)(None))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
    return builder.call(function, arguments)


def _kind_of(operand: Any) -> Lanes | None:
    if isinstance(operand, Lanes):
        return operand
    if isinstance(operand, types.Boolean):
        return MASK
    return INTS if isinstance(operand, types.Integer) else FLOATS if operand == types.float32 else None


def _define(function: Callable[..., Any], results: dict[tuple, Lanes], build: Callable[..., Any]) -> None:
    """Let `function` take vectors, mixed with scalars. `results` maps its operands' kinds to its own."""
    arity = len(next(iter(results)))

    def result_of(*operands: Any) -> Lanes | None:
        has_vector = any(isinstance(operand, Lanes) for operand in operands)
        return results.get(tuple(map(_kind_of, operands))) if has_vector else None

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        def spread(value: Any, kind: Any) -> Any:
            item = getattr(_kind_of(kind), "item", None)
            return (
                value
                if isinstance(kind, Lanes)
                else _splat(builder, context.cast(builder, value, kind, item))
            )

        return build(builder, *map(spread, values, signature.args))

    # Numba reads the arity from the typer's signature.
    typers = (lambda a: result_of(a), lambda a, b: result_of(a, b), lambda a, b, c: result_of(a, b, c))
    type_callable(function)(lambda context: typers[arity - 1])
    for first in range(arity):
        scalars, rest = [types.Number] * first, [types.Any] * (arity - first - 1)
        lower_builtin(function, *scalars, Lanes, *rest)(generate)
        if first:
            lower_builtin(function, types.Boolean, *scalars[1:], Lanes, *rest)(generate)


def _method(name: str, *leading: Any) -> Callable[..., Any]:
    return lambda builder, *values: getattr(builder, name)(*leading, *values)


def _cast(name: str, item: Any) -> Callable[..., Any]:
    return lambda builder, value: getattr(builder, name)(value, _vector(item))


def _extreme(comparison: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.icmp_signed(comparison, a, b), a, b)


def multiply_add(a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c` on vectors, fused where the processor can."""
    raise NotImplementedError("vectors exist only in compiled code")


def _define_operations() -> None:
    integer, floating = {(INTS, INTS): INTS}, {(FLOATS, FLOATS): FLOATS}
    for name, method in {"add": "add", "sub": "sub", "mul": "mul", "lshift": "shl", "rshift": "ashr"}.items():
        _define(getattr(operator, name), integer, _method(method))
    for name in ("and_", "or_", "xor"):
        _define(getattr(operator, name), integer | {(MASK, MASK): MASK}, _method(name))
    for name, symbol in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
        _define(getattr(operator, name), {(INTS, INTS): MASK}, _method("icmp_signed", symbol))
    _define(primitives.i32, {(INTS,): INTS}, lambda builder, value: value)
    _define(primitives.bits_of, {(FLOATS,): INTS}, _cast("bitcast", _I32))
    _define(primitives.float_of, {(INTS,): FLOATS}, _cast("bitcast", ir.FloatType()))
    _define(primitives.to_float, {(INTS,): FLOATS}, _cast("sitofp", ir.FloatType()))
    _define(primitives.truncate, {(FLOATS,): INTS}, _cast("fptosi", _I32))
    _define(primitives.select, {(MASK, kind, kind): kind for kind in (INTS, FLOATS)}, _method("select"))
    _define(primitives.minimum, integer, _extreme("<"))
    _define(primitives.maximum, integer, _extreme(">"))
    _define(primitives.add, floating, _method("fadd"))
    _define(primitives.subtract, floating, _method("fsub"))
    _define(primitives.multiply, floating, _method("fmul"))
    _define(primitives.divide, floating, _method("fdiv"))
    _define(
        multiply_add,
        {(FLOATS, FLOATS, FLOATS): FLOATS},
        lambda builder, *values: _call(builder, f"llvm.fmuladd.v{LANES}f32", values[0].type, *values),
    )


_define_operations()


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    start = (
        array if isinstance(kind, types.CPointer) else context.make_array(kind)(context, builder, array).data
    )
    return builder.gep(start, [index])


def _access(builder: Any, count: Any, whole: Callable[[], None], masked: Callable[[Any], None]) -> None:
    """Make a plain access if `count` fills a vector, and otherwise one under a mask of its first lanes."""
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (full, partial):
        with full:
            whole()
        with partial:
            limit = _splat(builder, builder.trunc(count, _I32))
            masked(builder.icmp_signed("<", _vector(_I32)(list(range(LANES))), limit))


@intrinsic
def load(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Load up to `count` contiguous items from a flat `index`, then zeros. Integers become 32-bit."""

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        source = _address(context, builder, array, *values[:2])
        kind = _vector(context.get_data_type(array.dtype))
        slot = numba.core.cgutils.alloca_once(builder, kind)
        builder.store(kind(None), slot)

        def whole() -> None:
            builder.store(builder.load(builder.bitcast(source, kind.as_pointer()), align=1), slot)

        def masked(mask: Any) -> None:
            name = f"llvm.masked.load.v{LANES}{kind.element.intrinsic_name}.p0"
            builder.store(_call(builder, name, kind, source, _I32(1), mask, kind(None)), slot)

        _access(builder, values[2], whole, masked)
        loaded = builder.load(slot)
        return builder.zext(loaded, _vector(_I32)) if array.dtype.bitwidth < 32 else loaded

    return (FLOATS if array.dtype == types.float32 else INTS)(array, types.intp, types.intp), generate


@intrinsic
def store(_: Any, array: Any, index: Any, count: Any, lanes: Any) -> Any:
    """Store the first `count` lanes, narrowed or widened to the array's items."""

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        target = _address(context, builder, array, *values[:2])
        kind, value = _vector(context.get_data_type(array.dtype)), values[3]
        if array.dtype.bitwidth != 32:
            value = builder.fpext(value, kind) if array.dtype == types.float64 else builder.trunc(value, kind)
        name = f"llvm.masked.store.v{LANES}{kind.element.intrinsic_name}.p0"
        _access(
            builder,
            values[2],
            lambda: builder.store(value, builder.bitcast(target, kind.as_pointer()), align=1),
            lambda mask: _call(builder, name, ir.VoidType(), value, target, _I32(1), mask),
        )
        return context.get_dummy_value()

    return types.void(array, types.intp, types.intp, lanes), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start bringing a byte's line into the cache. The flat `index` may lie past the end."""

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        to_read, into_every_level, as_data = _I32(0), _I32(3), _I32(1)
        source = _address(context, builder, array, *values)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), source, to_read, into_every_level, as_data)
        return context.get_dummy_value()

    return types.void(array, types.intp), generate


def _shuffled_bytes(builder: Any, value: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(value, value, _vector(_I32, len(order))(order))


@functools.cache
def code_loader(bits: int) -> Any:
    """Make `load(array, index)`, which gives a whole vector of packed codes, from the byte at `index`."""
    size, starts = bits * LANES // 8, [lane * bits for lane in range(LANES)]
    # Each lane takes the word that its code starts in, or if codes cross words the bytes from its first on.
    firsts = [start // 8 if 32 % bits else start // 32 * 4 for start in starts]

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        source = _address(context, builder, signature.args[0], *values)
        loaded = builder.load(builder.bitcast(source, _vector(_I8, size).as_pointer()), align=1)
        if bits == 8:
            return builder.zext(loaded, _vector(_I32))
        order = [min(first + byte, size - 1) for first in firsts for byte in range(4)]
        words = builder.bitcast(_shuffled_bytes(builder, loaded, order), _vector(_I32))
        shifts = _vector(_I32)([start - 8 * first for start, first in zip(starts, firsts, strict=True)])
        return builder.and_(builder.lshr(words, shifts), _splat(builder, _I32((1 << bits) - 1)))

    return intrinsic(lambda _, array, index: (INTS(array, types.intp), generate))


@functools.cache
def word_loader(size: int) -> Any:
    """Make `load(array, index)`, which gives `size` bytes into the low end of each lane.

    The others are arbitrary.
    """

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        source = _address(context, builder, signature.args[0], *values)
        loaded = builder.load(builder.bitcast(source, _vector(_I8, size * LANES).as_pointer()), align=1)
        order = [lane * size + min(byte, size - 1) for lane in range(LANES) for byte in range(4)]
        return builder.bitcast(_shuffled_bytes(builder, loaded, order), _vector(_I32))

    return intrinsic(lambda _, array, index: (INTS(array, types.intp), generate))


@functools.cache
def word_storer(size: int) -> Any:
    """Make `store(array, index, words)`, which stores the low `size` bytes of each lane, with no gaps."""

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        order = [4 * lane + byte for lane in range(LANES) for byte in range(size)]
        kept = _shuffled_bytes(builder, builder.bitcast(values[2], _vector(_I8, 4 * LANES)), order)
        target = _address(context, builder, signature.args[0], *values[:2])
        builder.store(kept, builder.bitcast(target, kept.type.as_pointer()), align=1)
        return context.get_dummy_value()

    return intrinsic(lambda _, array, index, words: (types.void(array, types.intp, INTS), generate))


@intrinsic
def look_up(_: Any, table: Any, indices: Any) -> Any:
    """Lanes of `table`, by the low bits of each index. It needs HAS_LOOK_UP."""
    name = "llvm.x86.avx512.permvar.sf.512" if LANES == 16 else "llvm.x86.avx2.permps"
    return FLOATS(FLOATS, INTS), lambda context, builder, _, values: _call(
        builder, name, values[0].type, *values
    )


@functools.cache
def nibble_decoder(values: tuple[int, ...]) -> Any:
    """Make `decode(array, index)`, which gives 32 codes of 4 bits as four vectors. It needs AVX2.

    `values` has each code's bfloat16 bits. Shuffles within halves of a register are cheaper than `look_up`.
    """
    octets, pairs = _vector(_I8, 32), _vector(ir.IntType(16), 16)

    def interleaved(builder: Any, a: Any, b: Any, is_upper: int) -> Any:
        count = a.type.count
        starts = (half * count // 2 + is_upper * count // 4 for half in range(2))
        order = [start + i + side for start in starts for i in range(count // 4) for side in (0, count)]
        return builder.shuffle_vector(a, b, _vector(_I32, count)(order))

    def generate(context: Any, builder: Any, signature: Any, arguments: list[Any]) -> Any:
        source = _address(context, builder, signature.args[0], *arguments)
        loaded = builder.load(builder.bitcast(source, _vector(_I8, 16).as_pointer()), align=1)
        # Each half of the register takes the codes of its own four lanes.
        order = [4 * vector + 2 * half + i for half in range(2) for vector in range(4) for i in range(2)]
        spread = builder.zext(_shuffled_bytes(builder, loaded, order), pairs)
        codes = builder.and_(builder.or_(spread, builder.shl(spread, pairs([4] * 16))), pairs([0x0F0F] * 16))
        low, high = (
            _call(builder, "llvm.x86.avx2.pshuf.b", octets, octets(table * 2), builder.bitcast(codes, octets))
            for table in ([value & 0xFF for value in values], [value >> 8 for value in values])
        )
        halves = [builder.bitcast(interleaved(builder, low, high, i), pairs) for i in range(2)]
        words = [interleaved(builder, pairs(None), halves[i // 2], i % 2) for i in range(4)]
        floats = [builder.bitcast(word, _vector(ir.FloatType())) for word in words]
        return context.make_tuple(builder, signature.return_type, floats)

    return intrinsic(lambda _, array, index: (types.UniTuple(FLOATS, 4)(array, types.intp), generate))


@functools.cache
def byte_decoder(element: ElementFormat, vectors: int) -> Any:
    """Make `decode(array, index)`, which gives vectors of E4M3's or E5M2's values. It needs HAS_HALVES.

    Moved to the top of a float16, a code has its own value but for the bias, even if it is subnormal.
    """
    count = vectors * LANES
    words, floats = _vector(ir.IntType(16), count), _vector(ir.FloatType(), count)

    def generate(context: Any, builder: Any, signature: Any, arguments: list[Any]) -> Any:
        source = _address(context, builder, signature.args[0], *arguments)
        codes = builder.load(builder.bitcast(source, _vector(_I8, count).as_pointer()), align=1)
        bits = builder.shl(builder.sext(codes, words), words(10 - element.mantissa_bits))
        if element.exponent_bits == 4:
            # The exponent's top bit is a copy of the sign. This clears it, but NaN's code carries into it.
            bits = builder.xor(bits, builder.and_(builder.add(bits, words(0x80)), words(0x4000)))
        values = builder.fpext(builder.bitcast(bits, _vector(ir.HalfType(), count)), floats)
        values = builder.fmul(values, floats(2.0 ** (15 - element.bias)))
        places = (_vector(_I32)(list(range(start, start + LANES))) for start in range(0, count, LANES))
        parts = [builder.shuffle_vector(values, values, place) for place in places]
        return context.make_tuple(builder, signature.return_type, parts)

    return intrinsic(lambda _, array, index: (types.UniTuple(FLOATS, vectors)(array, types.intp), generate))


@intrinsic
def lane_numbers(_: Any) -> Any:
    return INTS(), lambda *_: _vector(_I32)(list(range(LANES)))


@intrinsic
def broadcast(_: Any, scalar: Any) -> Any:
    kind = FLOATS if scalar == types.float32 else INTS
    return kind(kind.item), lambda context, builder, signature, values: _splat(builder, values[0])


def _reduced(builder: Any, vectors: list[Any], combine: Callable[..., Any]) -> Any:
    """Return a lane for each of 1, 2 or 4 vectors. Halving them keeps the order the same on every processor.

    Two vectors' halves share a register, so four cost little more than one.
    """

    def picked(a: Any, b: Any, lanes: Any) -> Any:
        return builder.shuffle_vector(a, b, _vector(_I32, len(lanes))(list(lanes)))

    width, stride = LANES, LANES // len(vectors)
    while len(vectors) > 1:
        width //= 2
        halves = [[lane for lane in range(2 * LANES) if lane // width % 2 == side] for side in (0, 1)]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(builder, *[picked(*pair, half) for half in halves]) for pair in pairs]
    (value,) = vectors
    while width := width // 2:
        value = combine(builder, value, picked(value, value, [lane ^ width for lane in range(LANES)]))
    return picked(value, value, range(0, LANES, stride))


@intrinsic
def lane_maximum(_: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        return builder.extract_element(_reduced(builder, list(values), _extreme(">")), _I32(0))

    return types.int32(INTS), generate


@intrinsic
def add_lane_sums(_: Any, array: Any, index: Any, vectors: Any) -> Any:
    """Add the sum of each of a tuple's vectors to an item, from a flat `index` on."""

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        sums = _reduced(builder, numba.core.cgutils.unpack_tuple(builder, values[2]), _method("fadd"))
        target = builder.bitcast(_address(context, builder, array, *values[:2]), sums.type.as_pointer())
        builder.store(builder.fadd(builder.load(target, align=1), sums), target, align=1)
        return context.get_dummy_value()

    return types.void(array, types.intp, vectors), generate
