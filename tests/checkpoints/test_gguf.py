"""GGUF files, against the gguf package's own writer and decoder."""

import struct

import gguf
import numpy as np
import pytest

import numbafp4 as nf
from tests.support import BFLOAT16, DATA, assert_same, run_python

TYPES = gguf.GGMLQuantizationType
TINY = DATA / "checkpoints/tiny.gguf"


def write(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_token_list([f"word {i}" for i in range(1000)])
    writer.add_array("nested", [[1, 2], [3]])
    for name, (array, kind) in tensors.items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("shard_size", [0, 2])
def test_stacks_of_experts_and_plain_tensors(tmp_path, rng, shard_size):
    nv, mx = rng.integers(0, 255, (2, 40, 72), np.uint8), rng.integers(0, 250, (2, 3, 34), np.uint8)
    nv[0, 0, 0], plain = 0x7F, rng.standard_normal((2, 3)).astype(BFLOAT16)
    tensors = {
        "a.weight": (nv, TYPES.NVFP4),
        "b.weight": (nv[0], TYPES.NVFP4),
        "c": (mx, TYPES.MXFP4),
        "d": (plain.view(np.uint8), TYPES.BF16),
        "e": (np.zeros((2, 34), np.uint8), TYPES.Q8_0),
        "a.scale": (np.float32([2, 0.5]), None),
    }
    write(tmp_path / "model.gguf", tensors, split_max_tensors=shard_size)
    checkpoint, decoded = nf.open_checkpoint(tmp_path), gguf.dequantize(nv, TYPES.NVFP4)
    assert list(checkpoint) == list(tensors)[:-1]
    np.testing.assert_array_equal(nf.dequantize(checkpoint["a.weight"]), decoded * [[[2]], [[0.5]]])
    np.testing.assert_array_equal(nf.dequantize(checkpoint["b.weight"]), decoded[0])
    np.testing.assert_array_equal(nf.dequantize(checkpoint["c"]), gguf.dequantize(mx, TYPES.MXFP4))
    assert_same(checkpoint["d"], plain)
    with pytest.raises(ValueError, match="GGUF type Q8_0"):
        checkpoint["e"]


def test_bad_files(tmp_path):
    whole, start = TINY.read_bytes(), b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k"
    for content, message in [
        *[(whole[:size], "truncated") for size in (4, 30, 200, len(whole) - 40)],
        (whole[:8] + struct.pack("<Q", 2**60) + whole[16:], "the limit is"),
        *[(start + struct.pack("<IIQ", 9, kind, 2**62), "larger than the limit") for kind in (0, 8, 9)],
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
    ]:
        (tmp_path / "x.gguf").write_bytes(content)
        with pytest.raises(ValueError, match=f"not a readable GGUF file: .*{message}"):
            nf.open_checkpoint(tmp_path / "x.gguf")


def test_without_the_package_the_error_names_the_extra():
    code = f"import sys, numbafp4; sys.modules['gguf'] = None; numbafp4.open_checkpoint({str(TINY)!r})"
    assert "install numbafp4 with its gguf extra" in run_python(code, check=False).stderr
