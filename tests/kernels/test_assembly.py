"""Every kernel assembles for each architecture that it claims, and holds the instructions that it should."""

import re

import numpy as np
import pytest

import numbafp4 as nf
from numbafp4.arithmetic.digits import BASE_13, BYTES, CRT
from numbafp4.arithmetic.floats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from numbafp4.arithmetic.swizzles import LAYOUTS
from numbafp4.blocking import Blocking
from numbafp4.device.ptx.architectures import ARCHITECTURES, FROM_HOPPER
from numbafp4.device.ptx.mma import Multiply
from numbafp4.kernels.gemm import fp32_scales, repack, scaled_rows, simt
from numbafp4.kernels.gemm.layout import layout_of
from numbafp4.kernels.hopper import kernel as hopper
from numbafp4.kernels.hopper import tile as hopper_tile
from numbafp4.kernels.mma import kernel as mma
from numbafp4.kernels.mma import tile as mma_tile
from numbafp4.kernels.modular import join, plain, split
from numbafp4.kernels.modular.engines import DIGITS
from numbafp4.kernels.moe import mixing, routing
from numbafp4.kernels.quant import convert
from numbafp4.kernels.quant.generic import dequantize, elements, hadamard, maxima, packing, quantize, swizzle
from numbafp4.kernels.quant.vectorized import dequantize as fast_dequantize
from numbafp4.kernels.quant.vectorized import elements as fast_elements
from numbafp4.kernels.quant.vectorized import quantize as fast_quantize
from numbafp4.kernels.quant.vectorized.codec import Encoding
from numbafp4.kernels.quant.vectorized.tiles import LARGEST
from numbafp4.kernels.tensor.variant import Variant
from numbafp4.rounding import Rounding
from numbafp4.runtime import toolchain
from numbafp4.runtime.kernel import INT64
from numbafp4_patch import list_instructions
from tests.support import ELEMENTS, RECIPES, ROUNDINGS, disassembled

pytestmark = pytest.mark.toolchain
exhaustive = pytest.mark.exhaustive

FP8, NARROWER = {"e4m3", "e5m2"}, {"e3m2", "e2m3", "e2m1"}
CONVERTS = {"sm_80": set(), "sm_86": set(), "sm_89": FP8, "sm_90a": FP8}
FP8_PAIR = Multiply("e4m3", "e4m3")
E2M1, NVFP4 = nf.get_format("e2m1"), nf.get_format("nvfp4")


def assembled(kernel, architecture):
    """The PTX, the cubin and ptxas's report."""
    ptx = toolchain.compile_kernel(kernel, architecture)
    return ptx, *toolchain.assemble(ptx, architecture)


def check_converts(kernel, architecture, element, rounding):
    ptx = assembled(kernel, architecture)[0]
    has_convert = element.name in CONVERTS.get(architecture, FP8 | NARROWER)
    has_stochastic = has_convert and architecture in ("sm_100a", "sm_103a")
    assert ("cvt.rs" in ptx) == (has_stochastic and rounding == "stochastic_fast")
    if element.name in ("e3m4", "e0m3"):
        is_patched = (
            architecture[:5] == "sm_12" and rounding == "nearest" and not kernel.name.startswith("decode")
        )
        listed = list_instructions(toolchain.finished(ptx, architecture)) if "cvt.rn.satfinite" in ptx else []
        assert any(found.formats["destination"] == element.name for found in listed) == is_patched
    elif not kernel.name.startswith(("codes", "encode value")):
        assert (f".{element.name}x2" in ptx) == (has_convert and rounding == "nearest")


def rounder(element, rounding, architecture, bits=None):
    return elements.Rounder.of(element, Rounding(rounding, bits=bits), True, architecture)


def in_turn(cases):
    """Each case on every architecture. Only one of those runs by default, and the choice goes round."""
    return [
        pytest.param(*case, architecture, marks=() if (i - turn) % len(ARCHITECTURES) == 0 else exhaustive)
        for turn, case in enumerate(cases)
        for i, architecture in enumerate(ARCHITECTURES)
    ]


def usually(*chosen):
    """Every architecture, of which only these run by default."""
    return [pytest.param(name, marks=() if name in chosen else exhaustive) for name in ARCHITECTURES]


def codes_of(name, block=None):
    format = nf.get_format(name)
    return layout_of(Blocking(format, (1, 64, 1024), block or format.block, False)).codes


VARIANTS = [
    *[Variant(codes_of("mxfp4"), dtype, paired) for dtype in (BFLOAT16, FLOAT16) for paired in (True, False)],
    Variant(codes_of("mxfp4"), FLOAT32),
    Variant(codes_of("nvfp4"), BFLOAT16, activation="gpt-oss"),
    Variant(codes_of("mxfp4"), BFLOAT16, activation="swiglu"),
    Variant(codes_of("fp8"), BFLOAT16, types=Multiply("e4m3", "e5m2"), has_token_factors=True),
    Variant(codes_of("fp8"), BFLOAT16, types=FP8_PAIR, has_token_factors=True, factors_vary=True),
    Variant(codes_of("fp8"), BFLOAT16, True, None, FP8_PAIR, True, True, joins_factors=True),
    Variant(codes_of("fp8"), BFLOAT16, factors_vary=True),
    *[Variant(codes_of(name), BFLOAT16) for name in ("nvfp4_e0m3", "mxfp6_e3m2", "mxfp8")],
    Variant(DIGITS, np.dtype(np.uint8), types=Multiply("s8", "s8")),
    Variant(DIGITS, np.dtype(np.int32), types=Multiply("u8", "u8")),
]


HOPPER_TILES = hopper_tile.TILES + hopper_tile.PROMOTING_TILES
# The tile on which each variant is assembled by default: every tile, and the tightest for registers.
COVERING = (8, 0, 1, 2, 4, 5, 7, 9, 9, 9, 6, 3, 0, 8, 8, 5)


@pytest.mark.parametrize(
    ("tile", "variant"),
    [
        pytest.param(fitted, variant, marks=() if turn == usual else exhaustive)
        for turn, tile in enumerate(HOPPER_TILES)
        for variant, usual in zip(VARIANTS, COVERING, strict=True)
        if (fitted := hopper_tile.fitted(tile, variant))
    ],
)
def test_the_hopper_kernel(tile, variant, tmp_path):
    _, cubin, report = assembled(hopper.gemm_kernel(tile, variant), "sm_90a")
    sass = disassembled(cubin, tmp_path)
    assert tile.shared_bytes <= 227 << 10
    assert " 0 bytes stack frame, 0 bytes spill stores" in report
    assert "serialized" not in report
    # Multiplies go in groups of four, and only the last of a group signals that it has finished.
    multiplies = re.findall(
        r"HGMMA.*" if variant.decodes else r"IGMMA.*" if variant.types.is_integer else r"QGMMA.*", sass
    )
    assert len(multiplies) == 4 * sum("gsb0" in line for line in multiplies) > 0


@pytest.mark.parametrize(
    ("tile", "variant", "architecture"),
    [
        pytest.param(
            tile,
            variant,
            architecture,
            marks=() if (i - turn) % len(mma_tile.TILES) == (i - place) % 8 == 0 else exhaustive,
        )
        for turn, tile in enumerate(mma_tile.TILES)
        for i, variant in enumerate(VARIANTS)
        for place, architecture in enumerate(ARCHITECTURES)
        if architecture in variant.types.architectures
    ],
)
def test_the_mma_kernel(tile, variant, architecture):
    tile = mma_tile.fitted(tile, variant, architecture)
    ptx, _, report = assembled(mma.gemm_kernel(tile, variant, architecture in FROM_HOPPER), architecture)
    assert (
        0
        < tile.resident * tile.shared_bytes
        <= (99 if architecture[3:5] in ("86", "89", "12") else 227) << 10
    )
    assert ("m16n8k16" if variant.decodes else "m16n8k32") in ptx
    assert ", 0 bytes spill stores" in report


# The weights' format, the multiply, and the one instruction that the patched kernel must hold.
SCALED = [
    ("mxfp4", Multiply("e2m1", "e2m1", "e8m0", 32), "OMMA.SF e2m1 e2m1 e8m0 2X"),
    ("nvfp4", Multiply("e2m1", "e2m1", "e4m3", 16), "OMMA.SF e2m1 e2m1 e4m3 4X"),
    ("mxfp4", Multiply("e2m1", "e0m3", "e8m0", 16), "OMMA.SF e2m1 e0m3 e8m0 4X"),
    ("nvfp4_e0m3", Multiply("e0m3", "e2m1", "e4m3", 16), "OMMA.SF e0m3 e2m1 e4m3 4X"),
    ("mxfp4", Multiply("e2m1", "e4m3", "e8m0", 32), "QMMA.SF e2m1 e4m3"),
    ("mxfp6_e2m3", Multiply("e2m3", "e3m4", "e8m0", 32), "QMMA.SF e2m3 e3m4"),
    ("fp8_e3m4", Multiply("e3m4", "e4m3"), "QMMA e3m4 e4m3"),
]


@pytest.mark.parametrize(
    ("format", "types", "expected", "tile", "architecture"),
    [
        pytest.param(
            *case, tile, architecture, marks=() if (i - turn) % 6 == 0 == (i - place) % 2 else exhaustive
        )
        for i, case in enumerate(SCALED)
        for turn, tile in enumerate(mma_tile.TILES)
        for place, architecture in enumerate(("sm_120a", "sm_121a"))
    ],
)
def test_the_multiplies_of_sm_120(format, types, expected, tile, architecture):
    variant = Variant(codes_of(format), FLOAT32, types=types, has_token_factors=types.scale != "e8m0")
    tile = mma_tile.fitted(tile, variant, architecture)
    ptx, _, report = assembled(mma.gemm_kernel(tile, variant, True), architecture)
    assert tile.resident * tile.shared_bytes <= 99 << 10
    assert " 0 bytes stack frame, 0 bytes spill stores" in report
    listed = list_instructions(toolchain.finished(ptx, architecture))
    assert {" ".join([i.opcode, *i.formats.values(), *i.modifiers]) for i in listed} == {expected}


def test_an_instruction_is_refused_where_it_does_not_exist():
    with pytest.raises(ValueError, match="cvt_rs does not exist on sm_120a"):
        encoding = Encoding(E2M1, 8, "stochastic_fast", "sm_100a")
        toolchain.compile_kernel(fast_elements.encode_kernel(FLOAT32, encoding), "sm_120a")


@pytest.mark.parametrize("architecture", ["sm_75", *usually("sm_121a")])
def test_the_portable_kernels_hold_no_inline_ptx(architecture):
    for kernel in (
        simt.gemm_kernel(simt.TILES[0], codes_of("mxfp4"), BFLOAT16, INT64, BFLOAT16),
        simt.gemm_kernel(simt.TILES[1], codes_of("fp8"), FLOAT32, INT64, FLOAT32),
        repack.repack_kernel(codes_of("nvfp4")),
        fp32_scales.factors_kernel(NVFP4, True, 1.0),
        scaled_rows.rows_kernel(Multiply("e2m1", "e2m1", "e4m3", 16)),
        scaled_rows.rows_kernel(Multiply("e2m1", "e3m2", "e8m0", 32)),
        split.split_kernel(CRT, split.SLABS, INT64, False),
        split.split_kernel(BYTES, split.ROWS, np.dtype(np.int8), True),
        split.split_kernel(BASE_13, split.NIBBLES, np.dtype(np.uint64), False),
        join.table_kernel(),
        join.join_kernel(CRT, np.dtype(np.uint8), 8, False),
        join.join_kernel(BASE_13, FLOAT32, 1, True),
        plain.plain_kernel(INT64, np.dtype(np.uint8), 2),
        routing.count_kernel(INT64),
        routing.gather_kernel(INT64, np.dtype(np.uint64)),
        mixing.activate_kernel("swiglu", BFLOAT16),
        mixing.combine_kernel(BFLOAT16, FLOAT32, BFLOAT16, 4),
        mixing.combine_kernel(FLOAT32, BFLOAT16, FLOAT16, 1),
        convert.convert_kernel(FLOAT64, BFLOAT16),
        elements.encode_kernel(
            np.dtype(np.uint64), rounder(E2M1, "stochastic_fast", architecture, bits="given")
        ),
        elements.decode_kernel(E2M1, FLOAT64),
        maxima.maxima_kernel(FLOAT16),
        hadamard.rotate_kernel(False),
        hadamard.rotate_kernel(True),
        quantize.scales_kernel(NVFP4, "four-over-six", FLOAT32),
        dequantize.dequantize_kernel(NVFP4, FLOAT16),
        packing.pack_kernel(E2M1),
        packing.unpack_kernel(6),
        *[swizzle.swizzle_kernel(layout, bool(i)) for i, layout in enumerate(LAYOUTS.values())],
    ):
        assert " needs sm_" not in assembled(kernel, architecture)[0]


@pytest.mark.parametrize("architecture", usually("sm_90a", "sm_100a", "sm_103a", "sm_120a"))
def test_each_kernel_that_rounds_uses_cvt_rs_where_it_exists(architecture):
    mode, source = "stochastic_fast", fast_quantize.Source(BFLOAT16, False, False, 16, 16)
    portable = rounder(E2M1, mode, architecture)
    for kernel in (
        fast_elements.encode_kernel(FLOAT32, Encoding(E2M1, 8, mode, architecture, meets_nan=True)),
        fast_quantize.tile_kernel(source, fast_quantize.Rule(NVFP4, "te", mode, architecture)),
        elements.encode_kernel(FLOAT64, portable),
        quantize.codes_kernel(NVFP4, "te", FLOAT32, portable),
    ):
        check_converts(kernel, architecture, E2M1, mode)


@pytest.mark.parametrize("architecture", usually("sm_80", "sm_86", "sm_89", "sm_121a"))
def test_the_other_streaming_kernels(architecture):
    fp8 = nf.get_format("fp8")
    assembled(fast_quantize.survey_kernel(fast_quantize.Source(FLOAT16, True, True, 128, 128)), architecture)
    rule = fast_quantize.Rule(fp8, "amax", "nearest", architecture)
    for kernel in (
        fast_quantize.row_kernel(BFLOAT16, False, 128, rule),
        fast_quantize.tile_kernel(fast_quantize.Source(FLOAT32, False, False, LARGEST, LARGEST), rule),
        fast_dequantize.dequantize_kernel(fp8, fast_dequantize.Target(FLOAT16, True, False), architecture),
        fast_elements.decode_kernel(fp8.element, BFLOAT16, architecture),
    ):
        check_converts(kernel, architecture, fp8.element, "nearest")


@pytest.mark.parametrize(
    ("name", "rounding", "architecture"),
    [
        pytest.param(name, rounding, architecture, marks=() if architecture == "sm_100a" else exhaustive)
        for name in ELEMENTS
        for rounding in (ROUNDINGS[:1] if name == "e8m0" else ROUNDINGS)
        for architecture in ARCHITECTURES
    ],
)
def test_every_element(name, rounding, architecture):
    element = nf.get_format(name)
    encoding = Encoding(element, 8, rounding, architecture, meets_nan=True)
    check_converts(fast_elements.encode_kernel(BFLOAT16, encoding), architecture, element, rounding)
    if rounding == "nearest":
        check_converts(
            fast_elements.decode_kernel(element, FLOAT32, architecture), architecture, element, rounding
        )


@pytest.mark.parametrize(("name", "recipe", "architecture"), in_turn(RECIPES))
def test_every_recipe(name, recipe, architecture):
    format = nf.get_format(name)
    source = fast_quantize.Source(BFLOAT16, False, False, 1, format.block if format.scale else 128)
    kernel = fast_quantize.tile_kernel(source, fast_quantize.Rule(format, recipe, "nearest", architecture))
    check_converts(kernel, architecture, format.element, "nearest")
    if recipe == format.recipes[0]:
        target = fast_dequantize.Target(BFLOAT16, False, False)
        assembled(fast_dequantize.dequantize_kernel(format, target, architecture), architecture)
        assembled(quantize.scales_kernel(format, recipe, BFLOAT16), architecture)
        assembled(dequantize.dequantize_kernel(format, BFLOAT16), architecture)
