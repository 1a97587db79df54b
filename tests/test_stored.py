"""What earlier releases stored still opens, whole."""

import pickle

import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from tests.support import (
    BLOCK_FORMATS,
    ELEMENTS,
    STORED,
    STORED_FORMAT,
    STORED_WEIGHTS,
    VERSION_2,
    VERSION_3,
    assert_same,
    assert_same_quantized,
    stored_bands,
)


def stored(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


def test_the_format_records():
    records = stored("formats")
    assert set(records) <= {*ELEMENTS, *BLOCK_FORMATS}
    assert len(records) == 20
    for name, record in records.items():
        assert record == nf.get_format(name) == nf.get_format(record)


@pytest.mark.parametrize(
    ("format", "options"),
    [("mxfp4", {}), ("nvfp4", {"hadamard": True}), ("mxfp6_e3m2", {"axis": 0}), ("fp8", {"block": (2, 32)})],
)
def test_quantized_arrays(format, options):
    q, expected = stored("arrays")[format], reference.quantize(STORED_WEIGHTS, format, **options)
    assert_same_quantized(q, expected)
    assert (nf.dequantize(q) == reference.dequantize(expected)).all()


def test_bands():
    pickled = pickle.loads((VERSION_2 / "bands.pickle").read_bytes())
    for q in (pickled, nf.open_checkpoint(VERSION_2 / "bands.safetensors")["q"]):
        assert_same(nf.dequantize(q), stored_bands())


def test_a_format_of_ones_own():
    pickled = pickle.loads((VERSION_3 / "own.pickle").read_bytes())
    for q in (pickled, nf.open_checkpoint(VERSION_3 / "own.safetensors")["q"]):
        assert q.format == STORED_FORMAT
        assert_same_quantized(q, reference.quantize(STORED_WEIGHTS, STORED_FORMAT))


def test_digit_schemes_and_comparisons():
    results = stored("results")
    assert (results["scheme"].modulus, results["scheme"].digits, results["scheme"].base) == (65521, 2, 256)
    assert [row.format for row in results["comparison"]] == ["mxfp4", "nvfp4"]
    assert results["comparison"][0].bits == 4.25
