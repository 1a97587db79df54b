"""Projections that servers join into one matrix, which has room for only one global scale."""

from collections import defaultdict
from collections.abc import Mapping

# From llmcompressor and vLLM. Each applies to a module that has all those without a question mark.
_FUSED = (
    "gate_proj up_proj",
    "gate_proj dense_h_to_4h",
    "w1 w3",
    "fc1 fc3",
    "q_proj k_proj v_proj? output_gate_proj?",
    "k_proj v_proj",
    "query key value",
    "key_proj value_proj",
    "q k v",
    "wq wk wv",
    "to_q to_k to_v",
    "wq_du wk_dv wv_dv wr_du?",
    # Linear attention.
    "in_proj_qkv in_proj_z",
    "in_proj_b in_proj_a",
    "q_proj k_proj v_proj b_proj f_a_proj g_proj? g_a_proj?",
    "q_proj k_proj v_proj b_proj forget_gate.f_a_proj g_proj? g_a_proj?",
    # Latent attention, and its compressors and indexers.
    "q_a_proj kv_a_proj_with_mqa g_proj?",
    "wq_a wkv_a_with_mqa",
    "q_a_proj kv_proj",
    "wq_a wkv",
    "kv_proj gate_proj",
    "wkv wgate",
    "wk weights_proj",
)


def fused_groups(weights: Mapping[str, str]) -> list[list[str]]:
    """Share the weights out into groups, given them by their modules' names. One may have several names."""
    rules = defaultdict(list)
    for first, *others in map(str.split, _FUSED):
        rules[first].append(others)
    groups = {weight: [weight] for weight in weights.values()}
    for module, weight in weights.items():
        parent, dot, last = module.rpartition(".")
        for others in rules[last]:
            found = {other: weights.get(parent + dot + other.rstrip("?")) for other in others}
            if all(partner or other.endswith("?") for other, partner in found.items()):
                partners = [weight, *filter(None, found.values())]
                joined = list(dict.fromkeys(member for partner in partners for member in groups[partner]))
                groups |= dict.fromkeys(joined, joined)
    return list({group[0]: group for group in groups.values()}.values())
