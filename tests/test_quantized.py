"""QuantizedArray and PreparedWeights as values: indexing, moving and pickling."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from tests.support import DATA, assert_same, assert_same_quantized, awkward_values, on_host

KEYS = [0, -1, np.s_[:], np.s_[1:4], np.s_[2:4], np.s_[::2], np.s_[::-1], np.s_[3:3], np.int64(2)]


@pytest.mark.parametrize("shape", [(5, 16), (5, 1, 16)])
@pytest.mark.parametrize(
    ("format", "block"),
    [("mxfp6_e2m3", 7), ("nvfp4", (2, 16)), ("fp8", "tensor"), ("fp8", (2, 6)), ("fp8", "row")],
)
def test_indexing_commutes_with_decoding(device, rng, shape, format, block):
    q = nf.quantize(awkward_values(rng, shape, specials=False), format, block=block)
    values = reference.dequantize(q)
    for key in KEYS:
        assert_same(nf.dequantize(q.to(device)[key]), values[key])


def test_bad_indices():
    q = nf.quantize(np.ones((2, 32)), "mxfp4")
    with pytest.raises(IndexError, match="index 2 is out of range"):
        q[2]
    with pytest.raises(TypeError, match="integer or a slice"):
        q[0.5]


def test_attributes():
    q = nf.quantize(np.ones((2, 33, 3)), "NVFP4", axis=-2)
    assert (q.format.name, q.shape, q.axis, q.block, q.hadamard, q.device) == (
        "nvfp4",
        (2, 33, 3),
        1,
        16,
        False,
        "cpu",
    )
    assert (q.data.shape, q.scales.shape, q.global_scale.shape) == ((2, 3, 17), (2, 3, 3), (2,))
    assert (q.codes().shape, q.nbytes, len(q)) == ((2, 3, 33), 102 + 18 + 8, 2)
    assert "'nvfp4', shape=(2, 33, 3)" in repr(q)


def test_it_is_immutable():
    q = nf.quantize(np.ones(32), "mxfp4")
    with pytest.raises(AttributeError, match="immutable"):
        q.shape = (2,)
    with pytest.raises(ValueError, match="read-only"):
        q.data[0] = 1
    with pytest.raises(TypeError, match="call dequantize"):
        np.asarray(q)


def test_parts_may_have_their_narrow_dtypes():
    data, scales = np.ones((1, 32), ml_dtypes.float8_e4m3fn), np.full((1, 1), 4, ml_dtypes.float8_e8m0fnu)
    assert_same(nf.dequantize(nf.QuantizedArray("mxfp8", data, scales)), np.full((1, 32), 4, np.float32))


def test_moving_and_pickling(device, rng):
    q = nf.quantize(rng.standard_normal((32, 3)), "nvfp4", axis=0, block=(2, 16), hadamard=True)
    moved = q.to(device)
    assert moved.device[:4] == device
    assert_same(on_host(moved.codes()), reference.unpack(q.data, "e2m1", 32))
    for other in (moved.to("cpu"), pickle.loads(pickle.dumps(moved)), copy.deepcopy(q)):
        assert_same_quantized(other, q)
        assert (other.block, other.hadamard) == ((2, 16), True)


def test_a_stored_pickle_still_opens():
    q = pickle.loads((DATA / "quantized-0.1.0.pickle").read_bytes())
    assert_same_quantized(q, reference.quantize(np.arange(96).reshape(32, 3), "nvfp4", axis=0, hadamard=True))
    assert (q.format.name, q.block, q.hadamard) == ("nvfp4", 16, True)


def test_prepared_weights_refuse_to_be_stored():
    with pytest.raises(TypeError, match="store the QuantizedArray"):
        pickle.dumps(nf.prepare(nf.quantize(np.ones((1, 32)), "mxfp4")))
