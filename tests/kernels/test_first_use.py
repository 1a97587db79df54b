"""The known-answer checks, on models of hardware that works and of hardware that does not."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.device.ptx import convert, mma
from numbafp4.formats import E2M1, E4M3
from numbafp4.kernels import known_answers
from numbafp4.runtime import first_use
from numbafp4.runtime.devices import open_queue
from numbafp4.runtime.models import modelled
from tests.support import assert_same, captured, exact_operand


def product(rng, w_format, x_format):
    q, x = exact_operand(rng, (3, 32), w_format), exact_operand(rng, (2, 32), x_format)
    np.testing.assert_array_equal(
        nf.linear(x, q, device="cuda"), reference.dequantize(x) @ reference.dequantize(q).T
    )


@pytest.mark.parametrize(
    "formats", [("nvfp4", "nvfp4_e0m3"), ("mxfp8_e3m4", "mxfp8_e5m2"), ("fp8", "fp8_e3m4")]
)
def test_a_product_is_checked_once(rng, formats):
    with modelled("sm_120a", allows_generic=True) as queue:
        for products in (2, 3):
            product(rng, *formats)
            assert sum(name.startswith("sm80_gemm") for name in queue.launched) == products


@pytest.mark.parametrize("formats", [("mxfp4_e0m3", "mxfp4"), ("mxfp8", "mxfp8_e3m4")])
def test_a_patch_that_the_hardware_ignores_raises_every_time(monkeypatch, rng, formats):
    read, mistaken = mma.operand_matrix, {"e0m3": "e2m1", "e3m4": "e4m3"}
    monkeypatch.setattr(
        mma, "operand_matrix", lambda types, name, words: read(types, mistaken.get(name, name), words)
    )
    with modelled("sm_121a", allows_generic=True):
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"multiply of .* wrong results .* NUMBAFP4_PROVEN_ONLY=1"):
                product(rng, *formats)
        monkeypatch.setenv("NUMBAFP4_PROVEN_ONLY", "1")
        product(rng, *formats)


@pytest.mark.parametrize(
    ("architecture", "name", "options"),
    [
        ("sm_120a", "e0m3", {}),
        ("sm_100a", "e3m2", {}),
        ("sm_103a", "e2m1", {"rounding": "stochastic_fast", "seed": 1}),
    ],
)
def test_a_convert_that_truncates_raises_before_anything_is_written(monkeypatch, architecture, name, options):
    encoder, out = convert.encoder, np.full(32, 99, np.uint8)
    monkeypatch.setattr(convert, "encoder", lambda element, *_: encoder(element, "toward_zero"))
    monkeypatch.setattr(convert, "_rounded", lambda element, x, _: encoder(element, "toward_zero")(x, 0))
    x = np.linspace(-7, 7, 32, dtype=np.float32)
    with modelled(architecture):
        with pytest.raises(RuntimeError, match=f"convert to {name} .* NUMBAFP4_PROVEN_ONLY=1"):
            nf.encode(x, name, out=out, device="cuda", **options)
        assert (out == 99).all()
        monkeypatch.setenv("NUMBAFP4_PROVEN_ONLY", "1")
        assert_same(nf.encode(x, name, device="cuda", **options), nf.encode(x, name, device="cpu", **options))


def test_a_wrong_decode_raises(monkeypatch):
    monkeypatch.setattr(convert, "decoder", lambda _: lambda codes: codes.astype(np.float32))
    with modelled("sm_100a"), pytest.raises(RuntimeError, match="convert from e2m1"):
        nf.dequantize(nf.quantize(np.ones((1, 32)), "mxfp4", device="cpu"), device="cuda")


def test_a_fault_names_the_way_around(monkeypatch, rng):
    def fault(*_):
        raise RuntimeError("an illegal instruction")

    monkeypatch.setattr(mma, "_product", fault)
    with (
        modelled("sm_120a", allows_generic=True),
        pytest.raises(RuntimeError, match=r"illegal.*PROVEN_ONLY=1"),
    ):
        product(rng, "mxfp4", "mxfp4")


def test_a_bad_setting(monkeypatch):
    monkeypatch.setenv("NUMBAFP4_PROVEN_ONLY", "yes")
    with modelled("sm_120a"), pytest.raises(ValueError, match="must be 0 or 1, not 'yes'"):
        nf.encode(np.ones(16, np.float32), "e2m1", device="cuda")


def test_threads_wait_for_the_one_check():
    checks = []

    def use(_):
        with pytest.raises(RuntimeError, match="wrong results"):
            first_use.require(queue, "a path", lambda _: checks.append(sum(range(10**6))) or False)

    with modelled("sm_120a") as queue, ThreadPoolExecutor(4) as pool:
        list(pool.map(use, range(8)))
    assert len(checks) == 1


@pytest.mark.hopper
def test_the_checks_pass_on_hardware_inside_a_graph_capture():
    """This GPU answers them with the ordinary kernels."""
    from numbafp4.kernels.gemm import dispatch
    from numbafp4.kernels.quant import casts

    torch = pytest.importorskip("torch")
    x, nvfp4 = torch.ones(64, device="cuda"), nf.get_format("nvfp4")
    with captured() as graph:
        with open_queue(0, torch.cuda.current_stream().cuda_stream) as queue:
            known_answers.require_encoding(queue, E4M3, "nearest", casts.encode)
            known_answers.require_encoding(queue, E2M1, "stochastic_fast", casts.encode)
            known_answers.require_decoding(queue, E2M1, casts.decode)
            known_answers.require_product(
                queue, mma.Multiply("e2m1", "e2m1", "e4m3", 16), nvfp4, nvfp4, dispatch.multiply
            )
        codes = nf.encode(x, "e4m3")
    graph.replay()
    assert (codes == 0x38).all()
