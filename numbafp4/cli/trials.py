"""What `selftest` tries: a call for each path, and the reference's judgement of its result."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.arithmetic.activations import ACTIVATIONS, inputs_of
from numbafp4.arithmetic.floats import BFLOAT16, FLOAT32
from numbafp4.compat import SIMULATED
from numbafp4.formats import BLOCK_FORMATS, ELEMENT_FORMATS
from numbafp4.runtime.context import Operand, from_host, to_host
from numbafp4.runtime.libraries import NUMPY
from numbafp4.schemes import METHODS

ROWS, CHANNELS, DEPTH = (2, 4, 32) if SIMULATED else (256, 1024, 1024)

# Weights and activations: every format with itself, and then mixed pairs and other blocks.
_PAIRS = [
    *[((name, None), (name, None)) for name in BLOCK_FORMATS],
    (("fp8", (128, 128)), ("fp8", 128)),
    (("fp8", None), ("fp8_e3m4", None)),
    (("mxfp4", None), ("mxfp8", None)),
    (("mxfp8", None), ("mxfp8_e3m4", None)),
    (("nvfp4", None), ("nvfp4_e0m3", None)),
    (("mxfp4_e0m3", None), ("mxfp4", None)),
]


class Trial(NamedTuple):
    """`run()` works on arrays that are already on the device."""

    run: Callable[[], Any]
    is_right: Callable[[Any], bool]


def trials(gpu: int | None) -> Iterator[tuple[str, Callable[[], Trial]]]:
    """Each has a name, and is set up only if it is wanted."""
    for name in ELEMENT_FORMATS:
        yield f"encode {name}", functools.partial(_encode, gpu, name, "nearest")
        yield f"decode {name}", functools.partial(_decode, gpu, name)
        if name != "e8m0":
            yield f"encode {name}, stochastic_fast", functools.partial(_encode_at_random, gpu, name)
    for mode in ("toward_zero", "stochastic"):
        yield f"encode e2m1, {mode}", functools.partial(_encode, gpu, "e2m1", mode)
    for name in BLOCK_FORMATS:
        yield f"quantize {name}", functools.partial(_quantize, gpu, name)
        yield f"dequantize {name}", functools.partial(_dequantize, gpu, name)
        yield f"linear bfloat16 x {name}", functools.partial(_linear, gpu, (name, None), BFLOAT16)
    for name in ("mxfp4", "nvfp4", "fp8"):
        yield f"fake_quantize {name}", functools.partial(_fake_quantize, gpu, name)
        yield f"quantize {name}, search", functools.partial(_quantize, gpu, name, recipe="search", block=32)
    yield "linear float32 x mxfp4", functools.partial(_linear, gpu, ("mxfp4", None), FLOAT32)
    for w, x in _PAIRS:
        yield f"linear {x[0]} x {w[0]}{', in blocks' if x[1] else ''}", functools.partial(_linear, gpu, w, x)
    yield "linear, one row", functools.partial(_long_linear, gpu, 1, {})
    yield "linear, 16 rows", functools.partial(_long_linear, gpu, min(ROWS, 16), {})
    yield "grouped_gemm, a few rows", functools.partial(_grouped_gemm, gpu, [0, 2, 0, 0, 1, 0])
    yield "linear, transposed", functools.partial(_transposed_linear, gpu)
    yield "linear, batch_invariant", functools.partial(_invariant_linear, gpu)
    yield "linear, in e4m3", functools.partial(_long_linear, gpu, ROWS, {"compute_dtype": "e4m3"})
    for activation in ACTIVATIONS:
        yield f"moe {activation}", functools.partial(_moe, gpu, activation, ROWS)
    yield "moe, one token", functools.partial(_moe, gpu, "swiglu", 1)
    yield "moe, in e4m3", functools.partial(_moe, gpu, "swiglu", ROWS, "e4m3")
    for method in METHODS[1:]:
        for modulus in (13, 2**61 - 1):
            yield (
                f"modmatmul {method}, {modulus.bit_length()} bits",
                functools.partial(_modular, gpu, method, modulus),
            )


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _on(gpu: int | None, array: Any) -> Any:
    if isinstance(array, nf.QuantizedArray):
        return array if gpu is None else array.to(f"cuda:{gpu}")
    return from_host(array, gpu, NUMPY)


def _host(array: Any) -> np.ndarray:
    return to_host(Operand(array, "the result"))


def _equals(expected: np.ndarray) -> Callable[[Any], bool]:
    return lambda result: np.array_equal(_host(result), expected, equal_nan=expected.dtype.kind == "f")


def _quantized(values: np.ndarray, name: str, block: Any = None) -> nf.QuantizedArray:
    """Quantise by the reference, so that a trial depends on one path alone."""
    q = reference.quantize(values, name, block=block)
    return nf.QuantizedArray(name, q.data, q.scales, q.global_scale, shape=q.shape, block=block)


def _encode(gpu: int | None, name: str, mode: str) -> Trial:
    x, seed = 3 * _normal(ROWS, DEPTH), 1 if mode == "stochastic" else None
    bits = reference.random_bits(x.shape, mode, seed) if seed else None
    run = functools.partial(nf.encode, _on(gpu, x), name, rounding=mode, seed=seed)
    return Trial(run, _equals(reference.encode(x, name, rounding=mode, random_bits=bits)))


def _encode_at_random(gpu: int | None, name: str) -> Trial:
    """`cvt.rs` has its own use of the random bits, so only the share that rounds up is known."""
    x = np.full((ROWS, DEPTH), reference.decode([2, 3], name) @ [0.75, 0.25], np.float32)

    def is_right(result: Any) -> bool:
        steps = _host(result) - 2
        return bool(steps.max() == 1 and abs(steps.mean() - 0.25) < 2.2 / x.size**0.5)  # five deviations

    return Trial(
        functools.partial(nf.encode, _on(gpu, x), name, rounding="stochastic_fast", seed=1), is_right
    )


def _decode(gpu: int | None, name: str) -> Trial:
    codes = np.resize(np.arange(1 << ELEMENT_FORMATS[name].bits, dtype=np.uint8), (ROWS, DEPTH))
    return Trial(functools.partial(nf.decode, _on(gpu, codes), name), _equals(reference.decode(codes, name)))


def _quantize(gpu: int | None, name: str, **options: Any) -> Trial:
    x = _normal(ROWS, DEPTH)
    expected = reference.quantize(x, name, **options)
    parts = {
        part: value
        for part in ("data", "scales", "global_scale")
        if (value := getattr(expected, part)) is not None
    }
    run = functools.partial(nf.quantize, _on(gpu, x), name, **options)
    return Trial(run, lambda q: all(_equals(value)(getattr(q, part)) for part, value in parts.items()))


def _fake_quantize(gpu: int | None, name: str) -> Trial:
    x = _normal(ROWS, DEPTH)
    run = functools.partial(nf.fake_quantize, _on(gpu, x), name)
    return Trial(run, _equals(reference.dequantize(reference.quantize(x, name))))


def _dequantize(gpu: int | None, name: str) -> Trial:
    q = _quantized(_normal(ROWS, DEPTH), name)
    return Trial(functools.partial(nf.dequantize, _on(gpu, q)), _equals(reference.dequantize(q)))


def _linear(gpu: int | None, weights: tuple, activations: Any) -> Trial:
    q, values = _quantized(_normal(CHANNELS, DEPTH), *weights), _normal(ROWS, DEPTH)
    is_float = isinstance(activations, np.dtype)
    x: Any = values.astype(activations) if is_float else _quantized(values, *activations)
    values, w = x if is_float else reference.dequantize(x), reference.dequantize(q)
    exact, sizes = (
        reference.linear(a, b, compute_dtype=FLOAT32) for a, b in ((values, w), (abs(values), abs(w)))
    )
    # FP8 multiplies keep about 14 bits.
    bound = reference.error_bound(sizes, exact, DEPTH, FLOAT32) + 2.0**-12 * sizes * (not is_float)
    options = {"dtype": FLOAT32, "compute_dtype": activations if is_float else BFLOAT16}
    run = functools.partial(nf.linear, _on(gpu, x), nf.prepare(_on(gpu, q)), **options)
    return Trial(run, lambda y: bool((np.abs(_host(y) - exact) <= bound).all()))


def _long_linear(gpu: int | None, rows: int, options: dict[str, Any]) -> Trial:
    """K is long enough to be split or promoted. The last channel's scales are too far apart for FP8."""
    x, w = _normal(rows, 4 * DEPTH), _normal(CHANNELS, 4 * DEPTH)
    w[-1, :32] *= 1e-9
    q = _quantized(w, "mxfp4")
    expected = reference.linear(x, reference.dequantize(q), **options)
    run = functools.partial(nf.linear, _on(gpu, x), nf.prepare(_on(gpu, q)), **options)
    return Trial(run, _is_near(expected))


def _invariant_linear(gpu: int | None) -> Trial:
    many = _long_linear(gpu, 8 * ROWS, {})
    x, w = many.run.args  # type: ignore[attr-defined]
    run = functools.partial(nf.linear, w=w, batch_invariant=True)
    first = _host(run(_on(gpu, _host(x)[:1])))
    return Trial(
        functools.partial(run, x), lambda y: many.is_right(y) and np.array_equal(_host(y)[:1], first)
    )


def _transposed_linear(gpu: int | None) -> Trial:
    x, q = _normal(ROWS, CHANNELS), _quantized(_normal(CHANNELS, DEPTH), "nvfp4")
    expected = reference.linear(x, reference.dequantize(q).T)
    return Trial(
        functools.partial(nf.linear, _on(gpu, x), nf.prepare(_on(gpu, q)), transposed=True),
        _is_near(expected),
    )


def _is_near(expected: np.ndarray) -> Callable[[Any], bool]:
    return lambda y: bool((np.abs(_host(y) - expected) <= 2**-7 * expected.std()).all())


def _grouped_gemm(gpu: int | None, counts: list[int]) -> Trial:
    x, q = _normal(sum(counts), DEPTH), _quantized(_normal(len(counts), CHANNELS, DEPTH), "nvfp4")
    expected, offsets = reference.grouped_gemm(x, reference.dequantize(q), counts), np.cumsum([0, *counts])
    run = functools.partial(nf.grouped_gemm, _on(gpu, x), nf.prepare(_on(gpu, q)), offsets=_on(gpu, offsets))
    return Trial(run, _is_near(expected))


def _moe(gpu: int | None, activation: str, rows: int, compute_dtype: Any = BFLOAT16) -> Trial:
    width, x = min(CHANNELS, 64), _normal(rows, DEPTH)
    layers = [
        _quantized(_normal(*shape) / 16, "mxfp4")
        for shape in ((4, inputs_of(activation) * width, DEPTH), (4, width, width))
    ]
    routing = _normal(rows, 4).argsort(axis=1)[:, :2], _normal(rows, 2)
    decoded = [reference.dequantize(layer) for layer in layers]
    expected = reference.moe(
        x, decoded[0], decoded[1], *routing, activation=activation, compute_dtype=compute_dtype
    )
    bound = (2**-3 if isinstance(compute_dtype, str) else 2**-6) * np.abs(expected).max(axis=1, keepdims=True)
    arrays = [
        _on(gpu, x),
        *[nf.prepare(_on(gpu, layer)) for layer in layers],
        *[_on(gpu, a) for a in routing],
    ]
    run = functools.partial(nf.moe, *arrays, activation=activation, compute_dtype=compute_dtype)
    return Trial(run, lambda y: bool((np.abs(_host(y) - expected) <= bound).all()))


def _modular(gpu: int | None, method: str, modulus: int) -> Trial:
    a, b = (
        np.random.default_rng(1).integers(0, modulus, shape) for shape in ((ROWS, DEPTH), (DEPTH, CHANNELS))
    )
    run = functools.partial(nf.modmatmul, _on(gpu, a), _on(gpu, b), modulus, method=method)
    # A few rows are enough, and the reference is slow.
    return Trial(run, lambda c: np.array_equal(_host(c)[::7], reference.modmatmul(a[::7], b, modulus)))
