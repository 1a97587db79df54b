"""Other tools' checkpoints decode as those tools decode them, or not at all."""

import ml_dtypes
import numpy as np
import pytest

import numbafp4 as nf
from tests.checkpoints.files import edit_config, write_model
from tests.support import BFLOAT16, DATA, assert_same

SAMPLES = DATA / "checkpoints"
EXPECTED = dict(np.load(SAMPLES / "expected.npz"))
WEIGHT = "model.layers.0.mlp.down_proj.weight"

VALUES = np.arange(-96, 96).reshape(3, 64) % 13 - 6
FP8 = ("F8_E4M3", VALUES.astype(ml_dtypes.float8_e4m3fn))
PACKED, ONE = ("U8", np.full((3, 32), 0x2A, np.uint8)), ("F32", np.float32(1))
E4M3_SCALES, BYTE_SCALES = (
    ("F8_E4M3", np.full((3, 4), 0x40, np.uint8)),
    ("U8", np.full((3, 2), 128, np.uint8)),
)


def assert_as_expected(checkpoint, key):
    folder, name = key.split("/")
    dtype = BFLOAT16 if folder.startswith("compressed") else np.float32
    # Its NVFP4 values were multiplied by the global scale last, and so rounded elsewhere.
    tolerance = 2**-22 if key == "tiny.gguf/blk.0.ffn_down.weight" else 0
    values = nf.dequantize(checkpoint[name], dtype=dtype).astype(np.float32)
    np.testing.assert_allclose(values, EXPECTED[key], rtol=tolerance, strict=True)


@pytest.mark.parametrize("key", EXPECTED)
def test_every_sample(key):
    checkpoint = nf.open_checkpoint(str(SAMPLES / key.split("/")[0]))
    assert_as_expected(checkpoint, key)
    assert not [
        name
        for name in checkpoint
        if name.endswith(("weight_scale", "_packed", "_blocks", "_scales", ".scale"))
    ]
    assert all(isinstance(value, np.ndarray | nf.QuantizedArray) for value in checkpoint.values())


@pytest.mark.parametrize("key", [key for key in EXPECTED if not key.startswith("tiny")])
def test_without_a_config_names_decide_if_they_can(sample, key):
    folder = sample(key.split("/")[0])
    for config in folder.glob("*config.json"):
        config.unlink()
    if key.startswith("fp8-blocks"):
        with pytest.raises(ValueError, match=r"no config\.json gives weight_block_size"):
            nf.open_checkpoint(folder)[WEIGHT]
    else:
        assert_as_expected(nf.open_checkpoint(folder), key)


def test_the_stored_bytes_are_mapped_and_read_only():
    checkpoint, raw = (nf.open_checkpoint(SAMPLES / "modelopt-nvfp4", raw=raw) for raw in (False, True))
    assert np.shares_memory(checkpoint[WEIGHT].data, checkpoint[WEIGHT].data)
    assert_same(checkpoint[WEIGHT].data, raw[WEIGHT])
    assert raw[f"{WEIGHT}_scale"].dtype == ml_dtypes.float8_e4m3fn
    assert checkpoint["model.norm.weight"].dtype == BFLOAT16
    assert not checkpoint["model.norm.weight"].flags.writeable
    assert ("absent" in checkpoint, checkpoint.get("absent")) == (False, None)


@pytest.mark.parametrize(
    ("tensors", "settings", "expected"),
    [
        ({"weight": FP8, "weight_scale": ("F32", np.float32(3))}, None, 3 * VALUES),
        (
            {"weight": FP8, "weight_scale": ("BF16", np.array([3], BFLOAT16))},
            {"quant_method": "fp8"},
            3 * VALUES,
        ),
        (
            {
                "weight": FP8,
                "weight_scale": ("F16", np.float16([[1], [2], [3]])),
                "weight_zero_point": ("U8", np.uint8([0])),
            },
            {"quant_method": "compressed-tensors", "format": "float-quantized"},
            [[1], [2], [3]] * VALUES,
        ),
        (
            {"weight": FP8, "weight_scale_inv": ("F32", np.float32([[1, 2], [3, 4]]))},
            {"quant_method": "fp8", "weight_block_size": [2, 50]},
            np.kron([[1, 2], [3, 4]], np.ones((2, 50)))[:3, :64] * VALUES,
        ),
        (
            {"weight": FP8, "weight_scale_inv": ("F8_E8M0", np.uint8([[128]]))},
            {"quant_method": "fp8", "weight_block_size": [128, 128]},
            2 * VALUES,
        ),
        ({"weight": FP8, "weight_scale": ("F8_E8M0", BYTE_SCALES[1])}, None, 2 * VALUES),
        ({"weight": FP8, "scale_weight": ("F32", np.float32([3]))}, None, 3 * VALUES),
        ({"weight": FP8, "qscale_weight": ("F32", np.float32([1, 2, 3]))}, None, [[1], [2], [3]] * VALUES),
        (
            {"weight": ("I8", PACKED[1]), "weight_scale_inv": BYTE_SCALES},
            {"quant_method": "fp8", "weight_block_size": [128, 128]},
            np.tile([-2, 2], (3, 32)),
        ),
        ({"weight": ("F8_E5M2", VALUES.astype(ml_dtypes.float8_e5m2)), "weight_scale": ONE}, None, VALUES),
        (
            {"weight_packed": ("F4", PACKED[1], [3, 64]), "weight_scale": BYTE_SCALES},
            None,
            np.tile([-2, 2], (3, 32)),
        ),
        (
            {"weight.blocks": ("U8", PACKED[1].reshape(3, 2, 16)), "weight.scales": BYTE_SCALES},
            None,
            np.tile([-2, 2], (3, 32)),
        ),
    ],
)
def test_the_other_layouts(tmp_path, tensors, settings, expected):
    """A byte goes first, so that no tensor is aligned."""
    checkpoint = nf.open_checkpoint(write_model(tmp_path, {"step": ("U8", np.uint8(1)), **tensors}, settings))
    assert list(checkpoint) == ["step", "weight"]
    np.testing.assert_array_equal(nf.dequantize(checkpoint["weight"]), expected)
    np.testing.assert_array_equal(nf.linear(np.eye(64), checkpoint["weight"]), np.transpose(expected))


WORDS, HALVES = ("I32", np.ones((3, 8), np.int32)), ("F16", np.ones((3, 2), np.float16))


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"weight_packed": WORDS, "weight_scale": HALVES}, None, "unknown scheme"),
        ({"qweight": WORDS, "scales": HALVES}, {"quant_method": "gptq"}, "unknown scheme .*gptq"),
        ({"weight": ("U32", WORDS[1]), "scales": HALVES}, None, "unknown scheme"),
        ({"weight": PACKED, "weight.absmax": HALVES}, None, "unknown scheme"),
        ({"weight": ("I8", PACKED[1]), "weight_scale": ONE}, None, "unknown scheme"),
        ({"weight": HALVES, "scale_weight": ONE}, None, "unknown scheme"),
        ({"weight": FP8, "weight_scale": ONE}, {"quant_method": "new"}, "unknown scheme .*new"),
        ({"weight": FP8, "weight_scale": ONE, "input_rotation": HALVES}, None, "has 'm.input_rotation'"),
        ({"weight": FP8, "weight_scale": ONE, "weight.codebook": HALVES}, None, "has 'm.weight.codebook'"),
        ({"weight": PACKED, "weight_s_rel": HALVES}, None, "has 'm.weight_s_rel'"),
        ({"weight:qdata": FP8, "weight:scale": ONE}, None, "unknown scheme"),
        ({"_weight_qdata": FP8, "_weight_scale": BYTE_SCALES}, None, "unknown scheme"),
        ({"_weight_qdata": FP8, "_weight_scale": ONE, "_weight_act_pre_scale": ONE}, None, "act_pre_scale"),
        ({"weight": FP8, "scale": ONE}, {"quant_method": "fp8", "weight_block_size": [2, 32]}, "tiles of"),
        ({"weight": FP8, "weight_scale": ONE, "weight_zero_point": ONE}, None, "unknown scheme"),
        ({"weight": HALVES, "weight_scale": ONE}, None, "unknown scheme"),
        (
            {"weight_packed": PACKED, "weight_scale": BYTE_SCALES, "weight_g_idx": WORDS},
            None,
            "unknown scheme",
        ),
        (
            {"weight": PACKED, "weight_scale": E4M3_SCALES, "weight_scale_2": ONE, "pre_quant_scale": ONE},
            None,
            "pre_quant_scale",
        ),
        ({"weight": PACKED, "weight_scale": E4M3_SCALES}, None, "missing: it needs 'm.weight_scale_2'"),
        (
            {"weight_packed": PACKED, "weight_scale": E4M3_SCALES},
            None,
            "missing: it needs 'm.weight_global_scale'",
        ),
        ({"weight_packed": PACKED}, None, "missing: .*'m.weight_scale'"),
        ({"weight": FP8}, {"quant_method": "fp8"}, "missing: .*'m.weight_scale_inv'"),
        ({"weight_blocks": PACKED}, None, "missing: .*'m.weight_scales'"),
        ({"weight_scale": BYTE_SCALES}, None, "missing: .*'m.weight_packed'"),
        (
            {"weight_packed": PACKED, "weight_scale": ("U8", E4M3_SCALES[1])},
            None,
            r"scales has shape \(3, 4\)",
        ),
        (
            {"weight": FP8, "weight_scale_inv": HALVES},
            {"quant_method": "fp8", "weight_block_size": [128, 128]},
            "tiles of",
        ),
        (
            {
                "weight_packed": PACKED,
                "weight_scale": E4M3_SCALES,
                "weight_global_scale": ("F32", np.float32(0)),
            },
            None,
            "divided",
        ),
    ],
)
def test_what_is_not_understood_is_an_error_for_that_tensor(tmp_path, tensors, settings, message):
    others = {"layer_scale": HALVES, "layer": HALVES, "m.bias": ONE}
    write_model(tmp_path, {f"m.{name}": tensor for name, tensor in tensors.items()} | others, settings)
    checkpoint, name = nf.open_checkpoint(tmp_path), "m.qweight" if "qweight" in tensors else "m.weight"
    assert name in checkpoint
    with pytest.raises(ValueError, match=f"'{name}' .* cannot be read: .*{message}"):
        checkpoint[name]
    assert all((checkpoint[other] == 1).all() for other in others)


@pytest.mark.parametrize(
    "settings", [{"transform_config": {"config_groups": {"R1": {}}}}, {"format": "new", "config_groups": {}}]
)
def test_a_config_that_changes_what_the_bytes_mean(sample, settings):
    edit_config(folder := sample("compressed-tensors-nvfp4"), **settings)
    with pytest.raises(ValueError, match="unknown scheme"):
        nf.open_checkpoint(folder)[WEIGHT]


def test_narrow_tensors_with_no_scales_come_as_they_are(tmp_path):
    checkpoint = nf.open_checkpoint(
        write_model(tmp_path, {"weight": FP8, "four": ("F4", PACKED[1], [3, 64])})
    )
    assert_same(checkpoint["weight"], FP8[1])
    assert checkpoint["four"].astype(float).tolist() == [[-1, 1] * 32] * 3


def test_names_stay_text_in_html(tmp_path):
    page = nf.open_checkpoint(
        write_model(tmp_path, {"<script>": ONE, "<b>.weight_packed": PACKED})
    )._repr_html_()
    assert ("<script>" in page, "<b>" in page, "&lt;script&gt;" in page) == (False, False, True)
