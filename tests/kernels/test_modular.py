"""Modular products through the tensor cores' main loop: on instruction models, and every tile on a GPU."""

import re

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4 import schemes
from numbafp4.device.ptx import mma
from numbafp4.kernels.gemm import dispatch
from numbafp4.kernels.gemm.sm80_tiles import TILES
from numbafp4.kernels.modular.product import fastest_method
from numbafp4.runtime.models import modelled
from tests.kernels.test_tiles import TILES as GPU_TILES
from tests.support import worst_entry


def on_models(architecture, a, b, p, tile=TILES[3], **options):
    with modelled(architecture, allows_generic=True) as queue, dispatch.forced(tile):
        c = nf.modmatmul(a, b, p, device="cuda", **options)
    np.testing.assert_array_equal(c.astype(np.uint64), reference.modmatmul(a, b, p))
    return [name for name in queue.launched if name.startswith("sm80_gemm")]


def operands(rng, p, m, n, k):
    """Random entries, and a row and a column of each extreme."""
    a, b = (rng.integers(-(2**63), 2**63, shape) for shape in ((m, k), (n, k)))
    a[:3] = b[:3] = np.int64([[-1], [p // 2], [-(2**63)]])
    return a, b.T


@pytest.mark.parametrize(
    ("architecture", "method", "p", "types"),
    [
        ("sm_80", "base256", 251, "u8"),
        ("sm_80", "base256", 2013265921, "u8"),
        ("sm_86", "base128", 65521, "s8"),
        ("sm_89", "crt", 2, "s8"),
        ("sm_100a", "crt", 2**64 - 2**32 + 1, "s8"),
        ("sm_100a", "base13", 257, "s8"),
        ("sm_120a", "base13", 13, "e2m1"),
        ("sm_121a", "base13", 2013265921, "e2m1"),
    ],
)
def test_every_method(rng, architecture, method, p, types):
    assert f"a='{types}'" in on_models(architecture, *operands(rng, p, 5, 7, 21), p, method=method)[-1]


@pytest.mark.parametrize("tile", [TILES[1], TILES[5]])
def test_bytes_go_straight_in_and_out(rng, tile):
    a, b = rng.integers(0, 256, (19, 272), np.uint8), rng.integers(0, 256, (272, 66), np.uint8)
    on_models("sm_80", a, b, 13, tile, method="base256", dtype=np.uint8)


@pytest.mark.parametrize(
    ("architecture", "method", "p"),
    [("sm_80", "base256", 256), ("sm_80", "base128", 128), ("sm_80", "crt", 257), ("sm_120a", "base13", 13)],
)
def test_a_sum_is_cut_at_its_bound(monkeypatch, architecture, method, p):
    """Models are too slow for the real bounds, so the accumulators shrink."""
    scheme = nf.DigitScheme(p, method, k=41)
    limit = 40 * scheme.largest**2
    monkeypatch.setattr(schemes, "EXACT_UP_TO", dict.fromkeys(schemes.EXACT_UP_TO, limit))
    monkeypatch.setattr("numbafp4.kernels.known_answers.require", lambda *_: None)
    schemes.scheme_for.cache_clear()
    for k, chunks in ((40, 1), (41, 2)):
        a = np.full((1, k), worst_entry(scheme))
        assert len(on_models(architecture, a, a.T, p, method=method)) == chunks
    schemes.scheme_for.cache_clear()


def test_an_accumulator_that_loses_bits_raises(monkeypatch):
    product = mma._product

    def truncated(types, lanes):
        sums = product(types, lanes)
        return np.where(np.abs(sums) > 2**11, sums // 2 * 2, sums) if np.isfinite(sums[0, 0]) else sums

    monkeypatch.setattr("numbafp4.kernels.known_answers.require_product", lambda *_: None)
    monkeypatch.setattr(mma, "_product", truncated)
    with pytest.raises(RuntimeError, match=r"exact sum of 4-bit .* NUMBAFP4_PROVEN_ONLY=1"):
        on_models("sm_120a", [[1]], [[1]], 13, method="base13")
    monkeypatch.setenv("NUMBAFP4_PROVEN_ONLY", "1")
    assert "a='s8'" in on_models("sm_120a", [[1]], [[1]], 13, method="base13")[0]


def test_auto_takes_the_method_that_an_h100_ran_fastest():
    moduli = (13, 257, 65521, 2013265921, 2**61 - 1)
    for size, bases in ((256, 5), (1024, 4), (4096, 3)):
        methods = [fastest_method(schemes.Shape(size, size, size), p) for p in moduli]
        assert methods == ["base256"] * bases + ["crt"] * (len(moduli) - bases)
    assert fastest_method(schemes.Shape(8, 8, 8), 2**61 - 1) == "simt"


# Four rings of byte-wide weights do not fit in shared memory.
@pytest.mark.parametrize("tile", [tile for tile in GPU_TILES if not re.match("simt|sm80-2x16x4", tile.id)])
@pytest.mark.parametrize(("method", "p"), [("base256", 65521), ("crt", 2013265921)])
def test_every_tile(rng, tile, method, p):
    for m, n, k in [(17, 70, 2000), (411, 130, 100), (90, 3, 129)]:
        a, b = operands(rng, p, m, n, k)
        with dispatch.forced(tile):
            np.testing.assert_array_equal(
                nf.modmatmul(a, b, p, method=method, device="cuda"), reference.modmatmul(a, b, p)
            )
