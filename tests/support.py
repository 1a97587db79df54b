"""Inputs and comparisons that several test files share."""

import contextlib
import gc
import importlib.metadata
import math
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.runtime.context import Operand, from_host, to_host
from numbafp4.runtime.libraries import NUMPY

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DATA = Path(__file__).parent / "data"
SIGNED_ELEMENTS = ["e4m3", "e5m2", "e3m4", "e3m2", "e2m3", "e2m1", "e0m3"]
ELEMENTS = [*SIGNED_ELEMENTS, "e8m0"]
ROUNDINGS = ["nearest", "toward_zero", "stochastic", "stochastic_fast"]
BLOCK_FORMATS = list(reference.blocks.FORMATS)
RECIPES = [
    (name, recipe)
    for name in BLOCK_FORMATS
    for recipe in nf.get_format(name).recipes
    if recipe != "search" or name in ("mxfp4", "mxint8", "nvfp4", "int4")
]

# What the files in data/stored-0.1.0 were made from.
STORED, STORED_WEIGHTS = DATA / "stored-0.1.0", (np.arange(6 * 64).reshape(6, 64) % 23 - 11).astype("f4") / 4
VERSION_2, VERSION_3 = DATA / "stored-version-2", DATA / "stored-version-3"
STORED_FORMAT = nf.BlockFormat(
    "five", nf.ElementFormat("inf", 5, 1, max_code=12, has_infinity=True), 16, "e4m3", has_global_scale=True
)


def rounded(x, format, **options):
    return reference.dequantize(reference.quantize(x, format, **options))


def stored_bands():
    """The values of the array in VERSION_2, whose halves have their own global scales."""
    return np.vstack([rounded(half, "nvfp4") for half in (STORED_WEIGHTS[:3], 3 * STORED_WEIGHTS[3:])])


def on_gpu(array):
    """As a Numba device array."""
    return from_host(np.asarray(array), 0, NUMPY)


def on_host(array):
    return to_host(Operand(array, "array"))


@contextlib.contextmanager
def captured():
    """Yield a CUDA graph that captures the block, whichever libraries earlier tests have used."""
    torch = pytest.importorskip("torch")
    gc.collect()  # Numba would spoil the capture, if it freed an earlier test's arrays inside it.
    graph = torch.cuda.CUDAGraph()
    # So would JAX in the default mode, since a thread of its own polls its streams every few seconds.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        yield graph


def poisoned(shape, dtype):
    """An output that is NaN wherever it is not written."""
    return np.full(shape, np.nan, dtype)


def random_weights(rng, shape, scales=(126, 130)):
    """MXFP4 from random bytes, padding included. By default every weight is a multiple of 1/4."""
    *leading, k = shape
    data = rng.integers(0, 256, (*leading, -(-k // 2)), np.uint8)
    return nf.QuantizedArray(
        "mxfp4", data, rng.integers(*scales, (*leading, -(-k // 32)), np.uint8), shape=shape
    )


def small_integers(rng, shape, dtype=BFLOAT16):
    """Sums of their products with `random_weights` are exact in float32, in any order."""
    return rng.integers(-4, 5, shape).astype(dtype)


def assert_same(actual, expected):
    """Equal in dtype, shape and value. NaN equals NaN, but zeros must agree in sign."""
    actual, expected = on_host(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind not in "iu":
        with np.errstate(invalid="ignore"):
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))
    np.testing.assert_array_equal(actual, expected)


def assert_exact_product(actual, x, q, counts, bias=None):
    actual, x = on_host(actual), reference.dequantize(x) if isinstance(x, nf.QuantizedArray) else x
    with np.errstate(over="ignore"):
        expected = reference.grouped_gemm(x, reference.dequantize(q), counts, bias).astype(actual.dtype)
    np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64), strict=True)


def assert_close_product(actual, x, q, counts, bias=None, compute_dtype=BFLOAT16):
    """Element by element, within the bound that float32 sums allow."""
    actual, weights = on_host(actual), reference.dequantize(q)
    exact = reference.grouped_gemm(x, weights, counts, bias, compute_dtype=compute_dtype)
    absolute_bias = None if bias is None else np.abs(bias)
    magnitudes = reference.grouped_gemm(
        np.abs(x), np.abs(weights), counts, absolute_bias, compute_dtype=compute_dtype
    )
    bound = reference.error_bound(magnitudes, exact, q.shape[-1], actual.dtype)
    assert actual.shape == exact.shape
    assert (np.abs(actual.astype(np.float64) - exact) <= bound).all()


def assert_near(actual, expected, tolerance=2**-6):
    """Each token against its own size, since an activation may round to either of two neighbours."""
    assert actual.shape == expected.shape
    assert (
        np.abs(actual - expected) <= tolerance * np.abs(expected).max(axis=-1, keepdims=True, initial=0)
    ).all()


def assert_same_quantized(actual, expected):
    """Byte for byte, so that the bits of NaN scales count too."""
    assert (actual.shape, actual.axis % len(actual.shape)) == (
        expected.shape,
        expected.axis % len(expected.shape),
    )
    assert (actual.global_scale is None) == (expected.global_scale is None)
    for part in ("scales", "data", "global_scale"):
        if getattr(expected, part) is not None:
            ours, theirs = on_host(getattr(actual, part)), np.asarray(getattr(expected, part))
            bits = f"u{theirs.itemsize}"
            np.testing.assert_array_equal(ours.view(bits), theirs.view(bits), err_msg=part, strict=True)


def awkward_values(rng, shape, dtype=np.float32, specials=True):
    """Runs of very different sizes, with ties and zeros of both signs, and a few NaN and infinities."""
    size = math.prod(shape)
    spread = 8 if dtype == np.float16 else 20
    values = (
        rng.standard_normal(size) * np.repeat(2.0 ** rng.integers(-spread, spread, size // 24 + 1), 24)[:size]
    )
    mantissas, exponents = np.frexp(values)
    values = np.where(rng.random(size) < 0.3, np.ldexp(np.round(mantissas * 16) / 16, exponents), values)
    values[rng.random(size) < 0.05] *= 0
    values[size // 3 : size // 3 + 40] *= 0
    if specials and size > 8:
        values[rng.integers(0, size, 3)] = np.nan, np.inf, -np.inf
    return values.reshape(shape).astype(dtype)


def seeded(rounding, offset=32):
    """The options that choose a rounding, and make it repeatable."""
    return {"rounding": rounding} | (
        {"seed": 2**63 + 5, "offset": offset} if "stochastic" in rounding else {}
    )


def disassembled(cubin, folder):
    files = importlib.metadata.files("nvidia-cuda-nvdisasm") if not shutil.which("nvdisasm") else []
    tool = next((file.locate() for file in files if file.name == "nvdisasm"), "nvdisasm")
    (folder / "kernel.cubin").write_bytes(cubin)
    return subprocess.run(
        [tool, "-c", folder / "kernel.cubin"], capture_output=True, text=True, check=True
    ).stdout


def numbafp4(*arguments):
    command = [sys.executable, "-m", "numbafp4.cli", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    return result.returncode, " ".join(result.stdout.split()), result.stderr


def run_python(code, env=None, check=True):
    result = subprocess.run(
        [sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=300
    )
    assert not check or result.returncode == 0, result.stderr
    return result


# Formats with the blocks that tensor cores take, and then some that only the SIMT kernel does.
USUAL_BLOCKS = [
    *[(name, None) for name in BLOCK_FORMATS],
    ("mxfp4", 16),
    ("mxfp8", "row"),
    ("nvfp4", (16, 16)),
    ("fp8", "row"),
    ("fp8", 128),
    ("fp8_e5m2", (128, 128)),
]
UNUSUAL_BLOCKS = [("mxfp6_e2m3", 5), ("nvfp4", 24), ("fp8", (3, 64))]


def exact_operand(rng, shape, format, block=None, hadamard=False):
    """Small integers and halves under scales near 1, so that sums of products are exact in any order."""
    like = reference.quantize(np.zeros(shape), format, block=block)
    element, scale = nf.get_format(format).element, nf.get_format(format).scale
    codes = reference.encode(
        np.clip(rng.choice([-3, -2, -1.5, -1, 0, 0.5, 1, 2], shape), None, element.max // 0.5 / 2), element
    )
    if scale is None:
        choices = np.float32([0.5, 1, -3])
    else:
        choices = reference.encode([0.5, 1, 1.5, -1, 0] if scale.signed else [0.5, 1, 2], scale)
    global_scale = (
        None if like.global_scale is None else np.asarray(rng.choice(np.float32([0.5, 3]), shape[:-2]))
    )
    scales = rng.choice(choices, like.scales.shape)
    parts = (reference.pack(codes, element), scales, global_scale)
    return nf.QuantizedArray(format, *parts, shape=shape, block=block, hadamard=hadamard)


def every_weight(format, unusual, step=1):
    """One column with each code under each scale, where bfloat16 holds the weight as a normal number.

    Unless `unusual`, it keeps to finite codes and to scales below 1.
    """
    record = nf.get_format(format)
    element, has_codes = record.element, record.scale is not None
    scales = np.arange(1 << record.scale.bits, dtype=np.uint8) if has_codes else np.float32([1, -0.375])
    codes, scales = (grid.reshape(-1, 1) for grid in np.meshgrid(np.arange(1 << record.element.bits), scales))
    values, factors = (
        reference.decode(codes, element),
        reference.decode(scales, record.scale) if record.scale else scales,
    )
    with np.errstate(invalid="ignore"):
        sizes = np.abs(values.astype(np.float64) * factors)
    kept = ~np.isfinite(sizes) | (sizes == 0) | ((sizes >= 2.0**-126) & (sizes < 2.0**128))
    kept &= ~(np.isinf(values) & (factors == 0)) & (unusual | (np.isfinite(values) & ~(factors >= 1)))
    data, scales = reference.pack(codes[kept][::step, None], element), scales[kept][::step, None]
    global_scale = 1.0 if record.has_global_scale else None
    return nf.QuantizedArray(
        format, data, scales, global_scale, shape=(len(data), 1), block=None if has_codes else "row"
    )


# The benchmark's six, and then those at the edges of a number of digits.
MODULI = [
    13,
    257,
    65521,
    2013265921,
    2**61 - 1,
    2**64 - 2**32 + 1,
    2,
    9,
    10,
    127,
    128,
    129,
    169,
    256,
    2**32,
    2**32 + 1,
    2**63,
    2**64 - 1,
]


def worst_entry(scheme):
    """A residue with digits as large as they come. With residues, the first is -128."""
    if scheme.method == "crt":
        return 128
    digit = {"base256": 255, "base128": -64, "base13": 8}[scheme.method]
    reach = scheme.modulus - 1 if digit == 255 else scheme.modulus // 2
    values = [digit * sum(scheme.base**i for i in range(n + 1)) for n in range(scheme.digits)]
    nearest = digit if scheme.modulus == scheme.base else reach
    return max((value for value in values if abs(value) <= reach), key=abs, default=nearest) % scheme.modulus


def _own(name, element, block, scale, **options):
    return pytest.param(nf.BlockFormat(name, element, block, scale, **options), id=name)


# Between them they have every width, every kind of code and scale, and each way through a product.
OWN_FORMATS = [
    _own("powers", "e3m0", 32, "e8m0"),
    _own("ternary", "e0m1", 16, "e4m3", has_global_scale=True),
    _own("three", "e0m2", 16, "ue5m3"),
    _own("five", nf.ElementFormat("inf", 5, 1, max_code=12, has_infinity=True), 32, "ue5m0"),
    _own("seven", "e2m4", 16, "e4m3", has_global_scale=True),
    _own(
        "signed", nf.ElementFormat("int4", 4, 3, twos_complement=True), 16, "e4m3fnuz", has_global_scale=True
    ),
    _own("fnuz", "e5m2fnuz", 128, None),
]
