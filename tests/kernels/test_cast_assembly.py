"""Every cast assembles for each architecture that it claims, and holds the instructions that it should."""

import numpy as np
import pytest

import numbafp4 as nf
from numbafp4.arithmetic.floats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from numbafp4.arithmetic.recipes import recipe_for
from numbafp4.arithmetic.swizzles import LAYOUTS
from numbafp4.device.ptx.architectures import ARCHITECTURES
from numbafp4.device.ptx.convert import can_decode
from numbafp4.kernels.gemm import repack_nibbles
from numbafp4.kernels.gemm.layout import Codes
from numbafp4.kernels.grid import Overlap
from numbafp4.kernels.quant import convert
from numbafp4.kernels.quant.generic import dequantize, elements, hadamard, maxima, packing, quantize, swizzle
from numbafp4.kernels.quant.vectorized import dequantize as fast_dequantize
from numbafp4.kernels.quant.vectorized import elements as fast_elements
from numbafp4.kernels.quant.vectorized import fake, rows
from numbafp4.kernels.quant.vectorized import quantize as fast_quantize
from numbafp4.kernels.quant.vectorized.codec import RunDecoder, run_encoder
from numbafp4.kernels.quant.vectorized.source import Source, survey
from numbafp4.kernels.quant.vectorized.tiles import LARGEST
from numbafp4.kernels.quant.vectorized.transfer import FloatRun, TileTransfer
from numbafp4.rounding import Rounding
from numbafp4.runtime import toolchain
from numbafp4.runtime.kernel import Kernel
from numbafp4_patch import list_instructions
from tests.kernels.assembly import assembled, encode_kernel, in_turn, tier, usually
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
        is_patched = architecture[:5] == "sm_12" and rounding == "nearest" and "Decode(" not in kernel.name
        listed = list_instructions(toolchain.finished(ptx, architecture)) if "cvt.rn.satfinite" in ptx else []
        assert any(found.formats["destination"] == element.name for found in listed) == is_patched
    elif not kernel.name.startswith(("encode_blocks", "encode_values")):
        assert (f".{element.name}x2" in ptx) == (has_convert and rounding == "nearest")


def rounder(element, rounding, architecture, bits=None):
    return elements.Rounder.of(element, Rounding(rounding, bits=bits), True, architecture)


def writer(format, recipe, rounding, architecture):
    encoder = run_encoder(format.element, format.element.bits, rounding, architecture)
    return fast_quantize.RunWriter(recipe_for(format, recipe), encoder)


def tile_kernel(dtype, block, writer):
    source = Source(TileTransfer(dtype, False), Overlap(False), *block)
    return Kernel(fast_quantize.quantize_tiles, fast_quantize.QuantizeTiles(source, writer))


def decode_kernel(dtype, element, architecture):
    decoder = RunDecoder(element, 8, 16 // dtype.itemsize, can_decode(element, architecture))
    return Kernel(fast_elements.convert_runs, fast_elements.Decode(dtype, decoder))


def dequantize_kernel(dtype, format, transposed, architecture):
    spec = fast_dequantize.Dequantize(
        format, dtype, transposed, False, can_decode(format.element, architecture)
    )
    return Kernel(fast_dequantize.dequantize_tiles, spec)


def test_an_instruction_is_refused_where_it_does_not_exist():
    with pytest.raises(ValueError, match="cvt_rs does not exist on sm_120a"):
        toolchain.compile_kernel(encode_kernel(FLOAT32, E2M1, "stochastic_fast", "sm_100a"), "sm_120a")


@pytest.mark.parametrize("architecture", ["sm_75", *usually("sm_121a")])
def test_the_generic_kernels_hold_no_inline_ptx(architecture):
    given_bits = rounder(E2M1, "stochastic_fast", architecture, bits="given")
    for function, spec in (
        (convert.convert_items, convert.Convert(FLOAT64, BFLOAT16)),
        (elements.encode_values, elements.Encode(np.dtype(np.uint64), given_bits)),
        (elements.decode_codes, elements.Decode(FLOAT64, E2M1)),
        (maxima.segment_maxima, maxima.Maxima(FLOAT16)),
        *[(hadamard.rotate_runs, hadamard.Rotate(back)) for back in (False, True)],
        (quantize.choose_scales, quantize.ChooseScales(FLOAT32, recipe_for(NVFP4, "four-over-six"))),
        (dequantize.dequantize_values, dequantize.Dequantize(NVFP4, FLOAT16)),
        (packing.pack_groups, packing.Pack(E2M1)),
        (packing.unpack_codes, packing.Pack(nf.get_format("e3m2"))),
        *[(swizzle.move_scales, swizzle.Swizzle(kind, bool(i))) for i, kind in enumerate(LAYOUTS.values())],
    ):
        assert " needs sm_" not in assembled(Kernel(function, spec), architecture)[0]


@pytest.mark.parametrize("architecture", usually("sm_90a", "sm_100a", "sm_103a", "sm_120a"))
def test_each_kernel_that_rounds_uses_cvt_rs_where_it_exists(architecture):
    mode = "stochastic_fast"
    generic = rounder(E2M1, mode, architecture)
    for kernel in (
        encode_kernel(FLOAT32, E2M1, mode, architecture),
        tile_kernel(BFLOAT16, (16, 16), writer(NVFP4, "te", mode, architecture)),
        Kernel(elements.encode_values, elements.Encode(FLOAT64, generic)),
        Kernel(quantize.encode_blocks, quantize.EncodeBlocks(FLOAT32, recipe_for(NVFP4, "te"), generic)),
    ):
        check_converts(kernel, architecture, E2M1, mode)


@pytest.mark.parametrize("architecture", usually("sm_80", "sm_121a"))
def test_the_other_vectorized_kernels(architecture):
    fp8, source = nf.get_format("fp8"), Source(TileTransfer(FLOAT16, True), Overlap(False), 128, 128, True)
    assembled(Kernel(survey, source), architecture)
    own = writer(fp8, "amax", "nearest", architecture)
    for kernel in (
        Kernel(
            rows.quantize_rows,
            rows.QuantizeRows(FloatRun(BFLOAT16, 16), False, 128, own, Overlap.on(architecture)),
        ),
        tile_kernel(FLOAT32, (LARGEST, LARGEST), own),
        dequantize_kernel(FLOAT16, fp8, True, architecture),
        decode_kernel(BFLOAT16, fp8.element, architecture),
    ):
        check_converts(kernel, architecture, fp8.element, "nearest")


@pytest.mark.parametrize(
    ("name", "rounding", "architecture"),
    [
        pytest.param(name, rounding, architecture, marks=tier(architecture == "sm_100a", turn))
        for turn, name in enumerate(ELEMENTS)
        for rounding in (ROUNDINGS[:1] if name == "e8m0" else ROUNDINGS)
        for architecture in ARCHITECTURES
    ],
)
def test_every_element(name, rounding, architecture):
    element = nf.get_format(name)
    check_converts(encode_kernel(BFLOAT16, element, rounding, architecture), architecture, element, rounding)
    if rounding == "nearest":
        check_converts(decode_kernel(FLOAT32, element, architecture), architecture, element, rounding)


@pytest.mark.parametrize(("name", "recipe", "architecture"), in_turn(c for c in RECIPES if c[1] != "search"))
def test_every_recipe(name, recipe, architecture):
    format = nf.get_format(name)
    own = writer(format, recipe, "nearest", architecture)
    kernel = tile_kernel(BFLOAT16, (1, format.block if format.scale else 128), own)
    check_converts(kernel, architecture, format.element, "nearest")
    if recipe == format.recipes[0]:
        assembled(dequantize_kernel(BFLOAT16, format, False, architecture), architecture)
        assembled(Kernel(quantize.choose_scales, quantize.ChooseScales(BFLOAT16, own.recipe)), architecture)
        assembled(Kernel(dequantize.dequantize_values, dequantize.Dequantize(format, BFLOAT16)), architecture)


@pytest.mark.parametrize(("name", "recipe", "architecture"), in_turn(c for c in RECIPES if c[1] == "search"))
def test_the_search_keeps_its_errors_in_registers(name, recipe, architecture):
    spec = quantize.ChooseScales(BFLOAT16, recipe_for(nf.get_format(name), recipe), is_weighted=True)
    assert " 0 bytes spill stores" in assembled(Kernel(quantize.choose_scales, spec), architecture)[2]


@pytest.mark.parametrize("architecture", usually("sm_90a"))
def test_the_kernels_of_training(architecture):
    own, overlap = writer(NVFP4, "te", "stochastic", architecture), Overlap.on(architecture)
    floats, reader = TileTransfer(BFLOAT16, False), fast_dequantize.RunReader(NVFP4, False, False)
    for function, spec in (
        (fake.round_tiles, fake.RoundTiles(Source(floats, overlap, 1, 16), own, reader, floats)),
        (fake.round_rows, fake.RoundRows(FloatRun(BFLOAT16, 16), False, 128, own, overlap, reader)),
        (
            repack_nibbles.repack_atoms,
            repack_nibbles.RepackAtoms(Codes(E2M1, NVFP4.scale, 16), True, overlap),
        ),
    ):
        assert " 0 bytes spill stores" in assembled(Kernel(function, spec), architecture)[2]


def test_loops_that_index_tuples_are_unrolled_whole():
    """A loop that is left rolled chooses each item by a chain of branches, at half the speed."""
    ptx = toolchain.compile_kernel(dequantize_kernel(BFLOAT16, NVFP4, True, "sm_90a"), "sm_90a")
    assert ptx.count("st.global.v2") == 16
    assert ptx.count("bra") < 20
