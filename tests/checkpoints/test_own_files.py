"""`save_checkpoint` keeps everything, and its first files still open."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.checkpoints.writer import Writer
from tests.checkpoints.files import read_raw, write_raw
from tests.support import (
    BLOCK_FORMATS,
    DATA,
    assert_same,
    assert_same_quantized,
    awkward_values,
    on_gpu,
    rounded,
)

DTYPES = [
    bool,
    "u1",
    "i8",
    "f2",
    "f8",
    ">f4",
    "c8",
    "c16",
    np.longdouble,
    "U3",
    "S2",
    "M8[ms]",
    [("a", "u1"), ("b", [("c", "<f4", (2,))])],
    np.dtype("u1,i4", align=True),
    *[
        getattr(ml_dtypes, name)
        for name in ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e3m4", "float4_e2m1fn", "int4")
    ],
]


def round_trip(folder, tensors):
    nf.save_checkpoint(folder / "saved.safetensors", tensors)
    opened = nf.open_checkpoint(folder / "saved.safetensors")
    assert list(opened) == list(tensors)
    return opened


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_quantised_arrays(tmp_path, rng, format):
    cases = [
        ((3, 5, 37), {}),
        ((37, 3), {"axis": 0, "block": (2, 8)}),
        ((32,), {"hadamard": True}),
        ((2, 9), {"block": "row"}),
        ((0, 4), {}),
    ]
    tensors = {
        str(i): nf.quantize(awkward_values(rng, shape), format, **options)
        for i, (shape, options) in enumerate(cases)
    }
    tensors["strided"] = tensors["0"][::-2]
    for q, expected in zip(round_trip(tmp_path, tensors).values(), tensors.values(), strict=True):
        assert repr(q) == repr(expected)
        assert_same_quantized(q, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_arrays(tmp_path, rng, dtype):
    whole = rng.integers(0, 2, (3, 4 * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    tensors = {"é \n<b>": whole, "transposed": whole.T, "scalar": whole[0, 0, ...], "empty": whole[:0]}
    for array, expected in zip(round_trip(tmp_path, tensors).values(), tensors.values(), strict=True):
        assert (array.dtype, array.shape, array.flags.aligned) == (expected.dtype, expected.shape, True)
        assert (
            array.tobytes() == expected.tobytes() if not expected.dtype.names else (array == expected).all()
        )


def test_names_of_other_layouts_mean_nothing_in_our_files(tmp_path):
    (tmp_path / "config.json").write_text("{")
    tensors = {
        "weight_packed": np.ones((1, 16), np.uint8),
        "weight_scale": np.ones((1, 1), np.uint8),
        "q": nf.quantize([1], "mxfp4"),
        "q.global_scale": np.ones(2),
    }
    assert_same(round_trip(tmp_path, tensors)["weight_scale"], tensors["weight_scale"])


def test_device_arrays(tmp_path, cuda):
    x = np.arange(64, dtype=np.float32).reshape(2, 32)
    opened = round_trip(tmp_path, {"x": on_gpu(x), "q": nf.quantize(x, "nvfp4").to(cuda)})
    assert_same(opened["x"], x)
    assert_same_quantized(opened["q"], reference.quantize(x, "nvfp4"))


def test_it_is_an_ordinary_safetensors_file(tmp_path):
    x = np.arange(64, dtype=np.float32).reshape(2, 32)
    round_trip(tmp_path, {"q": nf.quantize(x, "nvfp4"), "x": x.T})
    file, expected = safe_open(tmp_path / "saved.safetensors", "np"), reference.quantize(x, "nvfp4")
    assert_same(file.get_tensor("x"), x.T)
    for part in ("data", "scales", "global_scale"):
        assert_same(file.get_tensor(f"q.{part}"), getattr(expected, part))
    record = {"format": "nvfp4", "shape": [2, 32], "axis": 1, "block": 16, "hadamard": False}
    assert json.loads(file.metadata()["numbafp4"]) == {"version": 1, "tensors": {"q": record}}


def test_version_1_still_opens():
    opened, x = nf.open_checkpoint(DATA / "version-1.safetensors"), np.arange(-96, 96).reshape(2, 3, 32) / 7
    for name, format, options in [
        ("nv", "nvfp4", {"hadamard": True}),
        ("six", "mxfp6_e2m3", {"axis": 1}),
        ("tiles", "fp8", {"block": (2, 16)}),
    ]:
        assert_same(nf.dequantize(opened[name]), rounded(x, format, **options))
    assert_same(opened["plain"], x.astype(ml_dtypes.bfloat16))
    np.testing.assert_array_equal(opened["complex"], 1j * x[0], strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "format version 99"),
        ({"tensors": []}, "malformed"),
        ({"tensors": {"plain": {}}}, "names both"),
        ({"tensors": {"absent": {}}}, "'absent.data' is missing"),
        ({"arrays": {"complex": {"dtype": "O", "shape": [1]}}}, "never loaded"),
    ],
)
def test_bad_records(tmp_path, change, message):
    header, data = read_raw(DATA / "version-1.safetensors")
    header["__metadata__"]["numbafp4"] = json.dumps(json.loads(header["__metadata__"]["numbafp4"]) | change)
    with pytest.raises(ValueError, match=message):
        dict(nf.open_checkpoint(write_raw(tmp_path / "x", header, data)))


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_saving_over_a_file_keeps_its_permissions(tmp_path, mode):
    (path := tmp_path / "private.safetensors").touch()
    path.chmod(mode)
    nf.save_checkpoint(path, {"a": np.arange(3)})
    assert path.stat().st_mode & 0o777 == mode
    assert_same(nf.open_checkpoint(path)["a"], np.arange(3))


def test_nothing_is_lost_when_saving_fails(tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    old, q = round_trip(tmp_path, {"x": np.arange(3)}), nf.quantize([1], "mxfp4")
    for tensors, error, message in [
        ({"q": q, "q.data": [1]}, ValueError, "stored as 'q.data'"),
        ({"q": q, "q.data": q}, ValueError, "names both"),
        ({3: [1]}, ValueError, "name must be text"),
        ({"__metadata__": [1]}, ValueError, "name must be text"),
        ({"x": np.array([None])}, TypeError, "pickling"),
        ({"x": nf.prepare(nf.quantize([[1]], "mxfp4"))}, TypeError, "pickling"),
        ([q], TypeError, "mapping"),
    ]:
        with pytest.raises(error, match=message):
            round_trip(tmp_path, tensors)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Writer, "write", fill_the_disk)
        round_trip(tmp_path, {"y": [1]})
    assert [path.name for path in tmp_path.iterdir()] == ["saved.safetensors"]
    assert nf.open_checkpoint(tmp_path)["x"].tolist() == [0, 1, 2]
    assert round_trip(tmp_path, {"first": [9], **old})["x"].tolist() == old["x"].tolist() == [0, 1, 2]
