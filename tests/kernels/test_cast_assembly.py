"""Every cast assembles for each architecture that it claims, and holds the instructions that it should."""

import numpy as np
import pytest

import numbafp4 as nf
from numbafp4.arithmetic.floats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from numbafp4.arithmetic.swizzles import LAYOUTS
from numbafp4.device.ptx.architectures import ARCHITECTURES
from numbafp4.kernels.quant import convert
from numbafp4.kernels.quant.generic import dequantize, elements, hadamard, maxima, packing, quantize, swizzle
from numbafp4.kernels.quant.vectorized import dequantize as fast_dequantize
from numbafp4.kernels.quant.vectorized import elements as fast_elements
from numbafp4.kernels.quant.vectorized import quantize as fast_quantize
from numbafp4.kernels.quant.vectorized.codec import Encoding
from numbafp4.kernels.quant.vectorized.tiles import LARGEST
from numbafp4.rounding import Rounding
from numbafp4.runtime import toolchain
from numbafp4_patch import list_instructions
from tests.kernels.assembly import assembled, exhaustive, in_turn, usually
from tests.support import ELEMENTS, RECIPES, ROUNDINGS

pytestmark = pytest.mark.toolchain

FP8, NARROWER = {"e4m3", "e5m2"}, {"e3m2", "e2m3", "e2m1"}
CONVERTS = {"sm_80": set(), "sm_86": set(), "sm_89": FP8, "sm_90a": FP8}
E2M1, NVFP4 = nf.get_format("e2m1"), nf.get_format("nvfp4")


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


def test_an_instruction_is_refused_where_it_does_not_exist():
    with pytest.raises(ValueError, match="cvt_rs does not exist on sm_120a"):
        encoding = Encoding(E2M1, 8, "stochastic_fast", "sm_100a")
        toolchain.compile_kernel(fast_elements.encode_kernel(FLOAT32, encoding), "sm_120a")


@pytest.mark.parametrize("architecture", ["sm_75", *usually("sm_121a")])
def test_the_generic_kernels_hold_no_inline_ptx(architecture):
    for kernel in (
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
