"""Finding a checkpoint's files, and refusing bad ones."""

import cProfile
import json
import pickle
import pstats
import struct
import zipfile

import numpy as np
import pytest

import numbafp4 as nf
from tests.checkpoints.files import edit_config, read_raw, write_model, write_raw
from tests.checkpoints.test_gguf import write as write_gguf
from tests.checkpoints.test_layouts import assert_as_expected
from tests.support import DATA, run_python

KEY, INDEX = "gpt-oss/model.layers.0.mlp.experts.down_proj", "model.safetensors.index.json"
SHARDS = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]


def test_a_hugging_face_cache(sample, tmp_path):
    blobs, snapshot = sample("gpt-oss"), tmp_path / "snapshot"
    snapshot.mkdir()
    for number, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(blobs / str(number)))
    for path in (snapshot, snapshot / INDEX):
        assert_as_expected(nf.open_checkpoint(path), KEY)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("key", [KEY, "fp8-blocks/model.layers.0.mlp.down_proj.weight"])
def test_json_as_windows_saves_it(sample, key, encoding):
    folder = sample(key.split("/")[0])
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(), encoding, newline="\r\n")
    assert_as_expected(nf.open_checkpoint(folder), key)


def test_shards_with_no_index(sample):
    (folder := sample("gpt-oss")).joinpath(INDEX).unlink()
    (folder / "._model.safetensors").write_bytes(b"macOS leaves these")
    assert_as_expected(nf.open_checkpoint(folder), KEY)
    with pytest.raises(ValueError, match="down_proj_scales"):
        nf.open_checkpoint(folder / SHARDS[0])[KEY.split("/")[1]]
    (folder / SHARDS[1]).unlink()
    with pytest.raises(FileNotFoundError, match=f"shard .*{SHARDS[1]} is missing"):
        nf.open_checkpoint(folder)


@pytest.mark.parametrize(
    ("shard", "error", "message"),
    [
        *[(name, ValueError, "outside its folder") for name in ("../x", "a/../../x", "/x", "..\\x", "C:x")],
        ("absent.safetensors", FileNotFoundError, "shard 'absent.safetensors' .* is missing"),
        (SHARDS[1], ValueError, "does not hold it"),
        (3, ValueError, "needs a weight_map"),
    ],
)
def test_a_bad_index(sample, shard, error, message):
    index = sample("gpt-oss") / INDEX
    index.write_text(json.dumps({"weight_map": {"model.norm.weight": shard}}))
    with pytest.raises(error, match=message):
        nf.open_checkpoint(index.parent)


def test_a_name_in_two_files(tmp_path):
    for name in ("a.safetensors", "b.safetensors"):
        write_model(tmp_path, {"x": ("U8", np.uint8(1))}, name=name)
    with pytest.raises(ValueError, match="'x' is in both"):
        nf.open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    "entry",
    [
        {"shape": [5]},
        {"shape": [-4]},
        {"shape": [2**62, 2**62]},
        {"data_offsets": [0, 2**40]},
        {"data_offsets": [4, 0]},
        {"data_offsets": [1, 5]},
        {"dtype": "F32"},
        {"dtype": "O"},
    ],
)
def test_a_header_that_lies(tmp_path, entry):
    path = write_raw(
        tmp_path / "x", {"x": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]} | entry}, bytes(4)
    )
    with pytest.raises(ValueError, match=r"not a readable safetensors file: .*header is wrong"):
        nf.open_checkpoint(path)


def test_files_that_are_no_checkpoint(tmp_path):
    whole, path = (
        (DATA / "checkpoints/fp8-blocks/model.safetensors").read_bytes(),
        tmp_path / "model.safetensors",
    )
    for content, message in [
        *[(whole[:size], "truncated") for size in (0, 5, 100, len(whole) - 1)],
        (struct.pack("<Q", 10**8 + 1) + whole[8:], "the limit is 100000000"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (pickle.dumps(2**70, protocol=2), "never loaded"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            nf.open_checkpoint(tmp_path)
    with zipfile.ZipFile(path.rename(tmp_path / "model.bin"), "w") as archive:
        archive.writestr("data.pkl", "")
    for path in (tmp_path, tmp_path / "model.bin"):
        with pytest.raises(ValueError, match="never loaded"):
            nf.open_checkpoint(path)
    with pytest.raises(FileNotFoundError):
        nf.open_checkpoint(tmp_path / "absent")


def test_a_bad_config(sample):
    edit_config(folder := sample("fp8-blocks"), weight_block_size=[0, 128])
    with pytest.raises(ValueError, match=r"config\.json is malformed: a block's size"):
        nf.open_checkpoint(folder)
    for text, message in [("{", "not valid JSON"), ("[" * 10**5, "not valid JSON"), ("[]", "JSON object")]:
        (folder / "config.json").write_text(text)
        with pytest.raises(ValueError, match=message):
            nf.open_checkpoint(folder)


@pytest.mark.parametrize(
    "name", ["checkpoints/tiny.gguf", "checkpoints/modelopt-nvfp4/model.safetensors", "version-1.safetensors"]
)
def test_mutated_headers_open_or_raise_value_error(tmp_path, rng, name):
    whole, refused = (DATA / name).read_bytes(), 0
    header = 300 if name.endswith("gguf") else len(whole) - len(read_raw(DATA / name)[1])
    for turn in range(300):
        content = bytearray(whole)
        content[rng.integers(header)] = rng.choice([*b"0129-a\0\1\xff", rng.integers(256)])
        (path := tmp_path / str(turn)).write_bytes(content)
        try:
            list(nf.open_checkpoint(path).values())
        except ValueError:
            refused += 1
    assert 50 < refused < 300


def test_opening_reads_no_data(tmp_path):
    size = 10**8
    header = {
        f"{i}.weight": {
            "dtype": "BF16",
            "shape": [size // 2000, 1000],
            "data_offsets": [i * size, (i + 1) * size],
        }
        for i in range(100)
    }
    with write_raw(tmp_path / "model.safetensors", header).open("ab") as file:
        file.truncate(file.tell() + 100 * size)
    code = f"""
import resource, numbafp4 as nf
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
assert sum(value.nbytes for value in nf.open_checkpoint({str(tmp_path)!r}).values()) == 10**10
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / before)
"""
    assert float(run_python(code).stdout) < 1.2


@pytest.mark.parametrize("keeps_shards", [True, False])
def test_a_new_file_beside_an_older_index(sample, keeps_shards):
    write_model(folder := sample("gpt-oss"), {"new": ("U8", np.uint8([7]))})
    for shard in () if keeps_shards else SHARDS:
        (folder / shard).unlink()
    assert {name: value.tolist() for name, value in nf.open_checkpoint(folder).items()} == {"new": [7]}


def write_shards(folder, count, kind="safetensors"):
    folder.mkdir(exist_ok=True)
    for i in range(1, count + 1):
        name = f"model-{i:05}-of-{count:05}.{kind}"
        if kind == "gguf":
            write_gguf(folder / name, {str(i): (np.float32([i]), None)})
        else:
            write_model(folder, {str(i): ("F32", np.float32([i]))}, name=name)
    return folder


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_more_shards_than_files_may_be_open(tmp_path, kind):
    code = f"""
import resource, numbafp4 as nf
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
tensors = dict(nf.open_checkpoint({str(write_shards(tmp_path, 300, kind))!r}))
print(sum(int(name) == value[0] for name, value in tensors.items()))
"""
    assert int(run_python(code).stdout) == 300


def test_opening_shards_takes_linear_work(tmp_path):
    def calls(count):
        folder = write_shards(tmp_path / str(count), count)
        with cProfile.Profile() as profile:
            nf.open_checkpoint(folder)
        return pstats.Stats(profile).total_calls

    assert calls(300) < 11 * calls(30)
