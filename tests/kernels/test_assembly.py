"""Every kernel assembles for each architecture that it claims, and holds the instructions that it should."""

import re

import numpy as np
import pytest

import numbafp4 as nf
from numbafp4.arithmetic.floats import BFLOAT16, FLOAT16, FLOAT32
from numbafp4.blocking import Blocking
from numbafp4.device.ptx.architectures import ARCHITECTURES, FROM_HOPPER
from numbafp4.device.ptx.mma import Multiply
from numbafp4.kernels.gemm.layout import layout_of
from numbafp4.kernels.hopper import kernel as hopper
from numbafp4.kernels.hopper import tile as hopper_tile
from numbafp4.kernels.mma import kernel as mma
from numbafp4.kernels.mma import tile as mma_tile
from numbafp4.kernels.modular.engines import DIGITS
from numbafp4.kernels.tensor.variant import Variant
from numbafp4.runtime import toolchain
from numbafp4_patch import list_instructions
from tests.kernels.assembly import assembled, exhaustive
from tests.support import disassembled

pytestmark = pytest.mark.toolchain

FP8_PAIR = Multiply("e4m3", "e4m3")
NVFP4 = nf.get_format("nvfp4")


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
