"""The tensor-core kernels assemble without spills, and hold the instructions that they should."""

import re
from dataclasses import replace

import pytest

import numbafp4 as nf
from numbafp4.arithmetic.floats import BFLOAT16, FLOAT16, FLOAT32
from numbafp4.blocking import Blocking
from numbafp4.device.ptx.mma import BF16, Multiply
from numbafp4.kernels.gemm import gemv, gemv_tiles, sm80, sm80_tiles, sm90, sm90_tiles
from numbafp4.kernels.gemm.e5m2_decoder import W4A8
from numbafp4.kernels.gemm.epilogues import FloatEpilogue, GptOssEpilogue, IntegerEpilogue, SwigluEpilogue
from numbafp4.kernels.gemm.layout import layout_of
from numbafp4.kernels.gemm.plan import Parts, decoder_for
from numbafp4.kernels.gemm.scaling import Promotion
from numbafp4.kernels.gemm.sm90_blocks import BlockScaledGemm
from numbafp4.kernels.gemm.transposed import TransposedBytes, TransposedNibbles
from numbafp4.kernels.grid import Overlap
from numbafp4.kernels.modular.engines import DIGITS
from numbafp4.runtime import toolchain
from numbafp4.runtime.kernel import Kernel
from numbafp4_patch import list_instructions
from tests.kernels.assembly import assembled, in_turn, overwritten_operands, tier
from tests.support import disassembled

pytestmark = pytest.mark.toolchain

FP8_PAIR = Multiply("e4m3", "e4m3")


def parts_of(name, types=BF16, epilogue=FloatEpilogue, dtype=BFLOAT16, packs=True, promotion=None):
    format = nf.get_format(name)
    layout = layout_of(Blocking(format, (1, 64, 1024), format.block, False))
    scales_follow = promotion in (None, Promotion())
    output = epilogue(
        dtype, (layout.spans > 0 and scales_follow) or types == W4A8, packs and dtype != FLOAT32
    )
    has_token_scales = scales_follow and types != BF16 and types.scale != "e8m0"
    return Parts(decoder_for(layout.codes, types), output, promotion, has_token_scales)


BLOCKS = Promotion(by_channel=True, by_token=True)
# Each with the Hopper tile's n_blocks and m on which it is assembled by default: the tightest for registers.
PARTS = [
    (parts_of("mxfp4"), (3, 192)),
    (parts_of("mxfp4", dtype=FLOAT16, packs=False), (1, 32)),
    (parts_of("mxfp4", dtype=FLOAT32), (3, 128)),
    (parts_of("nvfp4", epilogue=GptOssEpilogue), (2, 256)),
    (parts_of("mxfp4", epilogue=SwigluEpilogue), (4, 96)),
    (parts_of("fp8", Multiply("e4m3", "e5m2"), promotion=Promotion()), (2, 192)),
    (parts_of("fp8", FP8_PAIR, promotion=BLOCKS), (2, 192)),
    (parts_of("fp8", promotion=Promotion(by_channel=True, span_shift=1)), (3, 96)),
    (parts_of("nvfp4_e0m3"), (4, 32)),
    (parts_of("mxfp6_e3m2"), (1, 64)),
    (parts_of("mxfp8"), (2, 16)),
    (replace(parts_of("mxfp4"), decoder=TransposedNibbles(parts_of("mxfp4").decoder.codes)), (3, 192)),
    (replace(parts_of("mxfp8"), decoder=TransposedBytes(parts_of("mxfp8").decoder.codes)), (2, 256)),
    (Parts(decoder_for(DIGITS, Multiply("s8", "s8")), IntegerEpilogue(reduces=True)), (3, 192)),
    (Parts(decoder_for(DIGITS, Multiply("u8", "u8")), IntegerEpilogue(reduces=False)), (3, 16)),
]
HOPPER_PARTS = [
    (replace(parts_of("mxfp4", epilogue=GptOssEpilogue), gathers_rows=True, has_aligned_rows=True), (3, 192)),
    (replace(parts_of("nvfp4"), decoder=TransposedNibbles(parts_of("nvfp4").decoder.codes)), (5, 48)),
    (replace(parts_of("mxfp4", W4A8, SwigluEpilogue), has_aligned_rows=True), (3, 192)),
    (
        replace(parts_of("fp8", FP8_PAIR, promotion=BLOCKS), has_aligned_rows=True, is_token_major=True),
        (2, 256),
    ),
]


def sm80_cases(parts, architectures, turn):
    """Every tile that fits, on every architecture. One of them runs by default, and the choice goes round."""
    cases = []
    for architecture in architectures:
        tiles = [sm80_tiles.fitted(tile, parts, architecture) for tile in sm80_tiles.tiles_for(parts)]
        tiles = [tile for tile in tiles if tile]
        usual = tiles[turn % len(tiles)] if architecture == architectures[turn % len(architectures)] else None
        for tile in tiles:
            kernel = Kernel(sm80.sm80_gemm, sm80.Sm80Gemm(tile, parts, Overlap.on(architecture)))
            cases.append((kernel, architecture, tier(tile is usual, turn)))
    return cases


@pytest.mark.parametrize(
    ("tile", "parts"),
    [
        pytest.param(tile, parts, marks=tier((tile.n_blocks, tile.m) == usual, turn))
        for turn, (parts, usual) in enumerate(PARTS + HOPPER_PARTS)
        for tile in dict.fromkeys(sm90_tiles.candidates(parts, False) + sm90_tiles.candidates(parts, True))
    ],
)
def test_the_hopper_kernel(tile, parts, tmp_path):
    spec = (BlockScaledGemm if parts.is_token_major else sm90.Sm90Gemm)(tile, parts)
    _, cubin, report = assembled(Kernel(sm90.sm90_gemm, spec), "sm_90a")
    sass, types = disassembled(cubin, tmp_path), parts.decoder.types
    assert tile.shared_bytes <= 227 << 10
    # In the tightest tiles, a word or two may wait out the loop along K on the stack.
    assert int(re.search(r"(\d+) bytes stack frame", report)[1]) <= 8
    assert "serialized" not in report
    # Multiplies go in groups of four, and only the last of a group signals that it has finished.
    multiplies = re.findall(
        r"HGMMA.*" if types == BF16 else r"IGMMA.*" if types.is_integer else r"QGMMA.*", sass
    )
    assert len(multiplies) == 4 * sum("gsb0" in line for line in multiplies) > 0
    assert not overwritten_operands(sass)
    # racecheck overlooks a uniform predicate here, and reports writes from the warps that skip it.
    assert not re.findall(r"@!?UP\d+ +SYNCS\.EXCH", sass)


@pytest.mark.parametrize(("second", "faults"), [(8, set()), (4, {"MOV R5, RZ"})])
def test_an_operand_that_is_overwritten_in_flight_is_found(second, faults):
    turns = [
        [
            f"MOV R{first + 1}, RZ",
            f"HGMMA.64x8x16 R24, R{first}, gdesc[UR4], R24, gsb0",
            "WARPGROUP.DEPBAR.LE gsb0, 0x1",
        ]
        for first in (4, second)
    ]
    lines = [f"/*0000*/ {text} ;" for text in (*turns[0], *turns[1], "@P0 BRA `(.L_x_0)", "EXIT")]
    assert overwritten_operands("\n".join([".L_x_0:", *lines])) == faults


@pytest.mark.parametrize(
    ("kernel", "architecture"),
    [
        pytest.param(*case, marks=marks)
        for turn, (parts, _) in enumerate(PARTS)
        for *case, marks in sm80_cases(parts, parts.decoder.types.architectures, turn)
    ],
)
def test_the_mma_sync_kernel(kernel, architecture, tmp_path):
    (ptx, cubin, report), tile = assembled(kernel, architecture), kernel.spec.tile
    most = 99 if architecture[3:5] in ("86", "89", "12") else 227
    assert 0 < tile.resident_blocks * tile.shared_bytes <= most << 10
    assert ("m16n8k16" if kernel.spec.parts.decoder.types == BF16 else "m16n8k32") in ptx
    if spilled := int(re.search(r"(\d+) bytes spill stores", report)[1]):
        # A few words may wait out the loop along K, which runs from one barrier to the next.
        assert spilled <= (0 if architecture == "sm_90a" else 12)
        loops = [part for part in disassembled(cubin, tmp_path).split("BAR.SYNC") if "MMA" in part]
        assert {bool(re.search("STL|LDL", loop)) for loop in loops} == {False}


GEMVS = [
    (gemv.gemv, gemv.Gemv, gemv_tiles.TILES[0], parts_of("mxfp4")),
    (gemv.gemv, gemv.Gemv, gemv_tiles.TILES[1], parts_of("mxfp8", epilogue=SwigluEpilogue)),
    (gemv.gemv, gemv.Gemv, gemv_tiles.TILES[2], parts_of("nvfp4", epilogue=GptOssEpilogue)),
    (gemv.gemv, gemv.Gemv, gemv_tiles.TILES[3], parts_of("nvfp4")),
    (
        gemv.mixing_gemv,
        gemv.MixingGemv,
        gemv_tiles.MIXING_TILE,
        parts_of("fp8", promotion=Promotion(True, span_shift=1)),
    ),
]


@pytest.mark.parametrize(("function", "spec", "tile", "parts", "architecture"), in_turn(GEMVS))
def test_the_gemv(function, spec, tile, parts, architecture):
    kernel = Kernel(function, spec(tile, parts, Overlap.on(architecture)))
    assert kernel.launch_config.shared_bytes <= 99 << 10
    assert " 0 bytes spill stores" in assembled(kernel, architecture)[2]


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
    ("kernel", "architecture", "expected"),
    [
        pytest.param(*case, expected, marks=marks)
        for turn, (name, types, expected) in enumerate(SCALED)
        for *case, marks in sm80_cases(
            parts_of(name, types, dtype=FLOAT32, promotion=None if types.scale else Promotion()),
            ("sm_120a", "sm_121a"),
            turn,
        )
    ],
)
def test_the_multiplies_of_sm_120(kernel, architecture, expected):
    (ptx, _, report), tile = assembled(kernel, architecture), kernel.spec.tile
    assert tile.resident_blocks * tile.shared_bytes <= 99 << 10
    assert " 0 bytes stack frame, 0 bytes spill stores" in report
    listed = list_instructions(toolchain.finished(ptx, architecture))
    assert {" ".join([i.opcode, *i.formats.values(), *i.modifiers]) for i in listed} == {expected}
