"""The kernels around the tensor cores' products are plain Numba, so they assemble for any GPU."""

import numpy as np
import pytest

from numbafp4.arithmetic.digits import BASE_13, BYTES, CRT, joiner_for
from numbafp4.arithmetic.floats import BFLOAT16, FLOAT16, FLOAT32
from numbafp4.device.ptx.mma import Multiply
from numbafp4.formats import E2M1, E4M3, E8M0, get_format
from numbafp4.kernels.gemm import bases, fp32_scales, read_back, repack, scaled_rows, simt, sm80_launch
from numbafp4.kernels.gemm.layout import Codes
from numbafp4.kernels.grid import Overlap
from numbafp4.kernels.modular import join, plain, split
from numbafp4.kernels.moe import mixing, routing
from numbafp4.runtime.kernel import INT64, Kernel
from tests.kernels.assembly import assembled, usually

pytestmark = pytest.mark.toolchain

NVFP4, MXFP6 = get_format("nvfp4"), get_format("mxfp6_e3m2")
INT8, UINT8, UINT16, UINT64 = map(np.dtype, ("i1", "u1", "u2", "u8"))
IN_TURN = Overlap(uses_pdl=False)
KERNELS = {
    simt.simt_gemm: [
        simt.SimtGemm(simt.TILES[0], Codes(E2M1, E8M0, 32), BFLOAT16, INT64, BFLOAT16),
        simt.SimtGemm(simt.TILES[1], Codes(E4M3, None, 0), FLOAT32, INT64, FLOAT32),
    ],
    repack.repack_words: [repack.Repack(Codes(E2M1, E4M3, 16))],
    read_back.read_back_parts: [
        read_back.ReadBack(codes) for codes in (Codes(E2M1, E4M3, 16), Codes(E4M3, None, 0))
    ],
    fp32_scales.find_fp32_scales: [fp32_scales.Fp32Scales(NVFP4, with_blocks=True)],
    scaled_rows.lay_out_rows: [
        scaled_rows.ScaledRows(NVFP4, Multiply("e2m1", "e2m1", "e4m3", 16)),
        scaled_rows.ScaledRows(MXFP6, Multiply("e2m1", "e3m2", "e8m0", 32)),
    ],
    split.split_digits: [
        split.Split(CRT, split.ByteAtoms(), INT64, is_narrow=False),
        split.Split(BYTES, split.ByteRows(), INT8, is_narrow=True),
        split.Split(BASE_13, split.NibbleRows(), UINT64, is_narrow=False),
    ],
    join.make_table: [join.TableSpec()],
    join.join_sums: [
        join.JoinSpec(joiner_for(CRT, is_narrow=False), UINT8, UINT64),
        join.JoinSpec(joiner_for(BASE_13, is_narrow=True), FLOAT32, UINT8),
    ],
    plain.multiply_plainly: [plain.Plain(INT64, UINT8, UINT16)],
    bases.find_bases: [bases.Bases()],
    sm80_launch.add_splits: [sm80_launch.AddSplits(IN_TURN, BFLOAT16)],
    routing.count_chunks: [routing.Sort(IN_TURN, INT64)],
    routing.order_tokens: [routing.Sort(IN_TURN, INT64)],
    routing.copy_tokens: [routing.Sort(IN_TURN, INT64)],
    mixing.activate_rows: [mixing.Activate("swiglu", BFLOAT16)],
    mixing.combine_experts: [
        mixing.Combine(IN_TURN, mixing.Word(BFLOAT16, 4), FLOAT32, mixing.Word(BFLOAT16, 4)),
        mixing.Combine(IN_TURN, mixing.Word(FLOAT32, 1), BFLOAT16, mixing.Word(FLOAT16, 1)),
    ],
}


@pytest.mark.parametrize("architecture", ["sm_75", *usually("sm_121a")])
@pytest.mark.parametrize("function", KERNELS, ids=[function.py_func.__name__ for function in KERNELS])
@pytest.mark.slow
def test_they_hold_no_inline_ptx(function, architecture):
    for spec in KERNELS[function]:
        assert " needs sm_" not in assembled(Kernel(function, spec), architecture)[0]
