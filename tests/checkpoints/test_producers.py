"""Files that other tools wrote, against what those tools decode them to."""

import json

import numpy as np
import pytest

import numbafp4 as nf
from tests.checkpoints.files import edit_config, read_raw, write_model, write_raw
from tests.checkpoints.test_layouts import BYTE_SCALES, FP8, HALVES, ONE, PACKED, SAMPLES
from tests.support import BFLOAT16, assert_same

EXPECTED = dict(np.load(SAMPLES / "producers.npz"))
WHOLE_TILES, LAYER = "modelopt-swizzled-whole-tiles", "model.layers.0"
DOWN, K, OUT = (f"{LAYER}.{name}_proj.weight" for name in ("mlp.down", "self_attn.k", "self_attn.o"))
FOLDERS = sorted({key.split("/")[0] for key in EXPECTED} - {WHOLE_TILES})


def assert_as_produced(checkpoint, folder, prefix=""):
    names = [key.split("/")[1] for key in EXPECTED if key.startswith(f"{folder}/")]
    dtype = BFLOAT16 if folder in ("quark-fp8", "quark-channels") else np.float32
    for name in names:
        q = checkpoint[prefix + name]
        # Libraries multiply NVFP4's two scales in different orders.
        tolerance = 2**-22 if q.format.name == "nvfp4" else 0
        values = nf.dequantize(q, dtype=dtype).astype(np.float32)
        np.testing.assert_allclose(values, EXPECTED[f"{folder}/{name}"], tolerance, strict=True, err_msg=name)
    assert names


def edit_header(folder, edit):
    header, data = read_raw(folder / "model.safetensors")
    write_raw(folder / "model.safetensors", edit(header), data)


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_producer(folder):
    checkpoint = nf.open_checkpoint(SAMPLES / folder)
    assert_as_produced(checkpoint, folder)
    assert not [name for name in checkpoint if "scale" in name and "input_scale" not in name]
    for name, summary, _ in checkpoint._rows():
        assert not summary or summary[1:] == (checkpoint[name].shape, checkpoint[name].nbytes)


@pytest.mark.parametrize("folder", ["modelopt-stack-nvfp4", "modelopt-stack-channels"])
def test_stacks_of_experts_come_ready_for_products(folder):
    name = f"{LAYER}.mlp.experts.down_proj"
    y = nf.grouped_gemm(
        np.tile(np.eye(32), (2, 1)), nf.open_checkpoint(SAMPLES / folder)[name], counts=[32, 32]
    )
    np.testing.assert_allclose(y.reshape(2, 32, 64).mT, EXPECTED[f"{folder}/{name}"], 1e-6)


@pytest.mark.parametrize(
    "folder", ["mlx", "mxfp8", "modelopt-mxfp4", "modelopt-stack-nvfp4", "quark-channels"]
)
def test_without_a_config(sample, folder):
    ((path := sample(folder)) / "config.json").unlink()
    assert_as_produced(nf.open_checkpoint(path), folder)


def test_modelopts_own_config_serves(sample):
    ((folder := sample("modelopt-mixed")) / "config.json").unlink()
    assert_as_produced(nf.open_checkpoint(folder), "modelopt-mixed")


def test_mistrals_config_is_for_its_own_files(sample):
    ((folder := sample("mistral")) / "config.json").write_text(
        '{"quantization_config": {"quant_method": "new"}}'
    )
    assert_as_produced(nf.open_checkpoint(folder), "mistral")
    write_model(folder, {"weight": HALVES})
    (folder / "params.json").write_text("notes on a training run")
    assert list(nf.open_checkpoint(folder)) == ["weight"]


def test_swizzling_that_shapes_cannot_show_is_not_guessed():
    with pytest.raises(ValueError, match="swizzled=True or False"):
        nf.open_checkpoint(SAMPLES / WHOLE_TILES)[DOWN]
    assert_as_produced(nf.open_checkpoint(SAMPLES / WHOLE_TILES, swizzled=True), WHOLE_TILES)
    stored = nf.open_checkpoint(SAMPLES / WHOLE_TILES, raw=True)[f"{DOWN}_scale"]
    assert_same(nf.open_checkpoint(SAMPLES / WHOLE_TILES, swizzled=False)[DOWN].scales, stored.view(np.uint8))
    with pytest.raises(TypeError, match="swizzled must be True or False"):
        nf.open_checkpoint(SAMPLES / WHOLE_TILES, swizzled="no")


@pytest.mark.parametrize("shape", [(128, 4), (128, 16), (3, 4)])
def test_one_padded_layer_shows_how_all_are_stored(sample, shape):
    other = {
        "m.weight": PACKED,
        "m.weight_scale": ("F8_E4M3", np.zeros(shape, np.uint8)),
        "m.weight_scale_2": ONE,
    }
    ((folder := sample(WHOLE_TILES)) / "model.safetensors").rename(folder / "a.safetensors")
    write_model(folder, other, name="b.safetensors")
    checkpoint = nf.open_checkpoint(folder)
    assert checkpoint["m.weight"].shape == (3, 64)
    assert_same(checkpoint[DOWN].scales, nf.open_checkpoint(folder, swizzled=shape[0] == 128)[DOWN].scales)


def comfy_with_metadata(sample, prefix="", **changes):
    """The sample, with its marks moved from tensors into the header."""
    raw = nf.open_checkpoint(SAMPLES / "comfy", raw=True)
    marks = {n.split(".")[0]: json.loads(raw[n].tobytes()) for n in raw if n.endswith("comfy_quant")}
    layers = {name: options for name, options in (marks | changes).items() if options}
    metadata = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}
    edit_header(
        folder := sample("comfy"),
        lambda header: (
            {prefix + name.replace(".comfy_quant", "_old"): entry for name, entry in header.items()}
            | {"__metadata__": metadata}
        ),
    )
    return folder


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_comfyuis_marks_in_the_header_overrule_a_config(sample, prefix):
    folder = comfy_with_metadata(sample, prefix, fp8="float8_e4m3fn")
    (folder / "config.json").write_text('{"quantization_config": {"quant_method": "modelopt"}}')
    assert_as_produced(nf.open_checkpoint(folder), "comfy", prefix)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "nvfp4_new"}, "unknown scheme .*nvfp4_new"),
        ({"format": "nvfp4", "convrot": True}, "option 'convrot'"),
        ({"format": "nvfp4", "group_size": 32}, "option 'group_size'"),
        ({"name": "nvfp4"}, "malformed"),
        (None, "unknown scheme"),
    ],
)
def test_a_comfyui_layer_that_is_not_understood(sample, options, message):
    checkpoint = nf.open_checkpoint(comfy_with_metadata(sample, nvfp4=options))
    with pytest.raises(ValueError, match=message):
        checkpoint["nvfp4.weight"]
    assert checkpoint["mxfp8.weight"].shape == (128, 128)


def test_comfyui_scales_only_the_layers_that_it_marks(tmp_path):
    mark = ("U8", np.frombuffer(b'{"format": "float8_e4m3fn"}', np.uint8))
    tensors = {"scaled_fp8": ONE, "a.weight": FP8, "a.scale_weight": ONE, "a.scale_input": ONE}
    write_model(tmp_path, tensors | {"b.weight": FP8, "c.weight": FP8, "c.comfy_quant": mark})
    checkpoint = nf.open_checkpoint(tmp_path)
    assert checkpoint["a.weight"].format.name == "fp8"
    assert_same(checkpoint["b.weight"], FP8[1])
    with pytest.raises(ValueError, match=r"missing: it needs 'c\.weight_scale'"):
        checkpoint["c.weight"]


@pytest.mark.parametrize("key", ["torchao/int8", "torchao/mxfp6", "mlx/affine"])
def test_a_producers_other_formats_are_refused(key):
    folder, module = key.split("/")
    with pytest.raises(ValueError, match="unknown scheme"):
        nf.open_checkpoint(SAMPLES / folder)[f"{module}.weight"]


def test_torchao_without_its_global_scale(sample):
    edit_header(
        folder := sample("torchao"),
        lambda header: {name.replace("nvfp4._weight_per", "lost"): entry for name, entry in header.items()},
    )
    with pytest.raises(ValueError, match=r"missing: it needs 'nvfp4\._weight_per_tensor_scale'"):
        nf.open_checkpoint(folder)["nvfp4.weight"]


def quark(**weight):
    return {"layer_quant_config": {"*": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_tensor"} | weight}}}


@pytest.mark.parametrize(
    ("folder", "name", "settings", "message"),
    [
        ("modelopt-mxfp4", K, {"quant_algo": "MXINT4"}, "MXINT4"),
        ("modelopt-mixed", K, {"quantized_layers": {"renamed": {"quant_algo": "NEW"}}}, "NEW"),
        ("quark-channels", K, quark(qscheme="per_channel", ch_axis=1), "ch_axis 1"),
        ("quark-mxfp4", K, quark(dtype="uint8"), "uint8"),
        ("quark-mxfp4", K, quark(scale_format="e5m3"), "e5m3"),
        ("quark-mxfp4", K, {"algo_config": [{"name": "rotation"}]}, "rotates"),
        ("deepseek-v4", "layers.0.ffn.experts.0.w1.weight", {"expert_dtype": "int4"}, "int4"),
    ],
)
def test_settings_that_are_not_known(sample, folder, name, settings, message):
    edit_config(path := sample(folder), **settings)
    with pytest.raises(ValueError, match=f"unknown scheme: .*{message}"):
        nf.open_checkpoint(path)[name]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"bits": 4, "group_size": 32, "mode": "nf4"}, "mode 'nf4'"), ({"qformat_weight": "fp8_x"}, "fp8_x")],
)
def test_modes_that_are_not_known(tmp_path, settings, message):
    write_model(tmp_path, {"weight": ("U32", PACKED[1].view(np.uint32)), "scales": BYTE_SCALES}, settings)
    with pytest.raises(ValueError, match=message):
        nf.open_checkpoint(tmp_path)["weight"]


def test_an_unknown_algorithm_spoils_only_its_own_layers(sample):
    layers = {f"{LAYER}.self_attn": {"quant_algo": "NEW"}, f"{LAYER}.mlp.down_proj": {"quant_algo": "NVFP4"}}
    edit_config(folder := sample("modelopt-mixed"), quantized_layers=layers)
    assert [row.name for row in nf.open_checkpoint(folder)._rows() if row.error] in ([K, OUT], [OUT, K])


@pytest.mark.parametrize(
    ("model_type", "scales", "message"), [("new", (2,), "unknown"), ("gpt_oss", (2, 4), "output")]
)
def test_a_stack_that_could_lie_either_way(tmp_path, model_type, scales, message):
    codes = ("F8_E4M3", np.ones((2, 4, 4), np.uint8))
    write_model(tmp_path, {"up": codes, "up_weight_scale": ("F32", np.ones(scales, np.float32))})
    config = {"model_type": model_type, "quantization_config": {"quant_method": "modelopt"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        nf.open_checkpoint(tmp_path)["up"]


def test_bare_names_beside_floats_are_ordinary_tensors(tmp_path):
    tensors = {"norm.weight": HALVES, "norm.scale": HALVES, "router.scale": ONE, "head.global_scale": ONE}
    write_model(tmp_path, tensors, {"quant_method": "fp8"})
    assert {
        name: (value == 1).all() for name, value in nf.open_checkpoint(tmp_path).items()
    } == dict.fromkeys(tensors, True)
