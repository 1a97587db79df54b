"""transformers loads what `quantize` writes, with the weights that we decode."""

import numpy as np
import pytest

import numbafp4 as nf
from tests.support import BFLOAT16, numbafp4

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")

SIZES = {
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": 50,
}
CONFIGS = {
    "llama": {"intermediate_size": 96, "attention_bias": True},
    "qwen3": {"intermediate_size": 40, "tie_word_embeddings": True},
    "qwen3_moe": {"moe_intermediate_size": 32, "num_experts": 3, "num_experts_per_tok": 2},
}


@pytest.mark.parametrize(
    ("architecture", "format"),
    [
        *[(name, format) for name in ("llama", "qwen3") for format in ("nvfp4", "mxfp4", "mxfp8")],
        ("qwen3_moe", "mxfp4"),
    ],
)
def test_a_tiny_model(tmp_path, format, architecture):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **SIZES, **CONFIGS[architecture])
    models = transformers.AutoModelForCausalLM
    models.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "in", max_shard_size="30KB")
    assert numbafp4("quantize", tmp_path / "in", tmp_path / "out", "--format", format)[::2] == (
        0,
        "",
    )

    written = nf.open_checkpoint(tmp_path / "out")
    assert written["model.layers.0.self_attn.q_proj.weight"].format.name == format
    decoded = {
        name: nf.dequantize(v, dtype=BFLOAT16) if isinstance(v, nf.QuantizedArray) else v
        for name, v in written.items()
    }
    state = {name: torch.from_numpy(value.astype(np.float32)).bfloat16() for name, value in decoded.items()}
    config.save_pretrained(tmp_path / "decoded")
    pytest.importorskip("safetensors.torch").save_file(state, tmp_path / "decoded/model.safetensors")

    (loaded, report), expected = (
        models.from_pretrained(tmp_path / "out", output_loading_info=True),
        models.from_pretrained(tmp_path / "decoded"),
    )
    assert not any(report.values())
    tokens = torch.arange(20)[None]
    assert torch.equal(loaded(tokens).logits, expected(tokens).logits)
    for name, weight in expected.state_dict().items():
        assert torch.equal(loaded.state_dict()[name], weight), name
