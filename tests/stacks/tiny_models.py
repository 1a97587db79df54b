"""Tiny random models of any architecture, and decoding a quantised folder without numbafp4."""

import json

import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Each replaces the default of every setting that has one of these names.
SIZES = {
    64: """hidden_size d_model n_embd embed_dim dim hidden_dim emb_dim embedding_size out_hidden_size
        projection_dim word_embed_proj_dim mm_hidden_size vision_output_dim projector_input_dim
        projector_output_dim pooler_hidden_size lru_width""",
    96: """intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size
        intermediate_size_mlp shared_intermediate_size shared_expert_intermediate_size""",
    32: """head_dim d_kv moe_intermediate_size kv_lora_rank q_lora_rank v_head_dim image_size
        linear_key_head_dim linear_value_head_dim mamba_d_head moe_shared_expert_intermediate_size""",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim patch_size mamba_d_state mamba_chunk_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads",
    2: """num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers num_decoder_layers
        num_attention_heads num_key_value_heads num_heads n_head n_heads encoder_attention_heads
        decoder_attention_heads num_experts_per_tok moe_k linear_num_key_heads linear_num_value_heads""",
    1: "n_group topk_group first_k_dense_replace",
    128: "vocab_size vocab_size_per_layer_input",
}
_SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}


def _shrunk(config, changes):
    defaults = config.to_dict()
    settings = {name: _SIZE_OF[name] for name in _SIZE_OF if type(defaults.get(name)) is int}
    settings |= {name: 1 for name, id in defaults.items() if name.endswith("_token_id") and id}
    if "num_key_value_heads" in defaults:
        settings["num_key_value_heads"] = 2
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            settings[name] = {"model_type": part.model_type} | _shrunk(part, changes.get(name, {}))
    return settings | {name: value for name, value in changes.items() if name not in config.sub_configs}


def tiny_model(class_name, dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**_shrunk(model_class.config_class(), changes))
    with torch.device("meta"):
        assert model_class._from_config(config).num_parameters() < 3e7, "it is not tiny"
    model = model_class._from_config(config, dtype=dtype).eval()
    # Some weights start as zeros, which would hide whatever comes before them.
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, 0.08)
    return model


@torch.no_grad()
def output_of(model):
    """The logits, or the last hidden states of a model without a head."""
    torch.manual_seed(0)
    tokens, inputs = torch.arange(3, 23)[None], {}
    if model.main_input_name == "pixel_values":
        inputs["pixel_values"] = torch.randn(1, 3, 32, 32, dtype=model.dtype)
    elif model.main_input_name == "input_features":
        shape = (1, model.config.num_mel_bins, 2 * model.config.max_source_positions)
        inputs["input_features"] = torch.randn(shape, dtype=model.dtype)
    else:
        inputs["input_ids"] = tokens
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    device = next(parameter.device for parameter in model.parameters() if not parameter.is_meta)
    return model(**{name: value.to(device) for name, value in inputs.items()})[0].float().cpu()


def _fp4(pairs):
    """The OCP specification's E2M1, with the low nibble first."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    return torch.cat([magnitudes, -magnitudes])[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).long()]


def decode_by_hand(folder, into, dtype=torch.bfloat16):
    """Write the same model in floats. Transformers rounds what it decodes to bfloat16, and so does this."""
    tensors = safetensors.load_file(folder / "model.safetensors")
    for name in list(tensors):
        if name.endswith(".weight_scale"):
            name, scales = name.removesuffix("_scale"), tensors.pop(name)
            values = _fp4(tensors.pop(f"{name}_packed")) if name not in tensors else tensors[name].float()
            if scales.dtype == torch.uint8:
                scales = 2.0 ** (scales.float() - 127)
            else:
                scales = scales.float() / tensors.pop(f"{name}_global_scale")
            tensors[name] = (
                (values.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1).to(dtype)
            )
        elif name.endswith("_proj_scales"):
            name, scales = name.removesuffix("_scales"), 2.0 ** (tensors.pop(name).float() - 127)
            tensors[name] = (_fp4(tensors.pop(f"{name}_blocks")) * scales[..., None]).flatten(2).mT.to(dtype)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    if config["model_type"].startswith(("llama4", "granitemoe", "gemma4", "qwen3_vl_moe")):
        tensors = _stacked(tensors, is_transposed=config["model_type"].startswith("llama4"))
    into.mkdir()
    (into / "config.json").write_text(json.dumps(config))
    safetensors.save_file({name: t.contiguous() for name, t in tensors.items()}, into / "model.safetensors")
    return into


def _stacked(tensors, is_transposed):
    """With each layer's experts as `gate_up_proj` and `down_proj`."""
    tensors = dict(tensors)
    for first in [name for name in tensors if name.endswith("experts.0.down_proj.weight")]:
        module = first.removesuffix(".0.down_proj.weight")
        count = sum(name.startswith(module) and name.endswith(".down_proj.weight") for name in tensors)
        gate, up, down = (
            torch.stack([tensors.pop(f"{module}.{e}.{name}_proj.weight") for e in range(count)])
            for name in ("gate", "up", "down")
        )
        for name, stack in {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}.items():
            tensors[f"{module}.{name}"] = stack.mT if is_transposed else stack
    return tensors
