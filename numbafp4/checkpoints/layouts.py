"""Other tools' layouts: which tensors make up a quantised weight, and how they are arranged."""

import functools
from collections.abc import Mapping
from typing import Literal, NamedTuple

from numbafp4.checkpoints.container import Tensor

# A weight's tensors, by the patterns of their names within its module. A star is the weight's own name.
Parts = Mapping[str, Tensor]

_NIBBLES, _FP8, _WORDS = ("U8", "F4"), ("F8_E4M3", "F8_E5M2"), ("U32",)
_E4M3, _BYTES, _FLOAT = ("F8_E4M3",), ("U8",), ("F32", "BF16", "F16")
E8M0 = ("U8", "F8_E8M0")
_FP8_SCHEMES = "fp8 fbgemm_fp8 modelopt quark float-quantized naive-quantized"


class Layout(NamedTuple):
    """One way to store a weight. No two that a config allows may fit the same names, dtypes and shapes."""

    format: str  # with E4M3 elements, where the dtype of the codes may say E5M2
    schemes: str  # those under which a config or a header may have it, separated by spaces
    dtypes: Mapping[str, tuple[str, ...]]  # of the codes, the scales and any global scale, in this order
    global_scale: Literal["multiplier", "divisor", "amax"] = "multiplier"
    has_block_axis: bool = False  # the codes are [..., blocks, bytes of a block]
    is_transposed: bool = False  # the weight is [experts, inputs, outputs]
    blocks_inputs: bool = False  # and its blocks run down the inputs
    high_nibble_first: bool = False
    needs_scheme: bool = False  # since names and dtypes alone could mean something else


_STACKED_NVFP4 = {"*": _NIBBLES, "*_weight_scale": _E4M3, "*_weight_scale_2": _FLOAT}
_TORCHAO_NVFP4 = {"_*_qdata": _NIBBLES, "_*_scale": _E4M3}

LAYOUTS = (
    # GPT-OSS
    Layout("mxfp4", "mxfp4", {"*_blocks": _NIBBLES, "*_scales": E8M0}, has_block_axis=True),
    Layout("mxfp4", "mxfp4", {"*.blocks": _NIBBLES, "*.scales": E8M0}, has_block_axis=True),
    # ModelOpt and Quark
    Layout("nvfp4", "modelopt quark", {"*": _NIBBLES, "*_scale": _E4M3, "*_scale_2": _FLOAT}),
    Layout("mxfp4", "modelopt quark", {"*": _NIBBLES, "*_scale": E8M0}),
    Layout("mxfp8", "modelopt quark mxfp8 mxfp8-quantized comfy:mxfp8", {"*": _FP8, "*_scale": E8M0}),
    Layout("fp8", f"{_FP8_SCHEMES} comfy:fp8", {"*": _FP8, "*_scale": _FLOAT}),
    # ModelOpt's stacks of experts. Only NVFP4's shapes show which way they lie.
    Layout("nvfp4", "modelopt", _STACKED_NVFP4),
    Layout("nvfp4", "modelopt", _STACKED_NVFP4, is_transposed=True, blocks_inputs=True),
    Layout("mxfp4", "modelopt:transposed", {"*": _NIBBLES, "*_weight_scale": E8M0}, is_transposed=True),
    Layout("mxfp8", "modelopt:transposed", {"*": _FP8, "*_weight_scale": E8M0}, is_transposed=True),
    Layout(
        "fp8",
        "modelopt:transposed",
        {"*": _FP8, "*_weight_scale": _FLOAT},
        is_transposed=True,
        blocks_inputs=True,
    ),
    # compressed-tensors
    Layout(
        "nvfp4",
        "nvfp4-pack-quantized",
        {"*_packed": _NIBBLES, "*_scale": _E4M3, "*_global_scale": _FLOAT},
        global_scale="divisor",
    ),
    Layout("mxfp4", "mxfp4-pack-quantized", {"*_packed": _NIBBLES, "*_scale": E8M0}),
    # DeepSeek, with its own names and with those of transformers
    Layout("fp8", "fp8", {"*": _FP8, "*_scale_inv": (*_FLOAT, *E8M0)}),
    Layout("fp8", "fp8", {"*": _FP8, "scale": (*_FLOAT, *E8M0)}),
    Layout("mxfp4", "fp8", {"*": ("I8", "F4"), "*_scale_inv": E8M0}),
    Layout("mxfp4", "fp8", {"*": ("I8", "F4"), "scale": E8M0}),
    Layout("mxfp8", "mxfp8", {"*": _FP8, "*_scale_inv": E8M0}),
    # Mistral
    Layout("fp8", "fp8 float-quantized", {"*": _FP8, "qscale_weight": _FLOAT}),
    # ComfyUI
    Layout("fp8", "comfy:fp8", {"*": _FP8, "scale_weight": _FLOAT}),
    Layout(
        "nvfp4",
        "comfy:nvfp4",
        {"*": _BYTES, "*_scale": (*_E4M3, *_BYTES), "*_scale_2": _FLOAT},
        high_nibble_first=True,
        needs_scheme=True,
    ),
    # MLX, whose formats differ in the number of words for each scale
    Layout("mxfp4", "mlx", {"*": _WORDS, "scales": _BYTES}),
    Layout("mxfp8", "mlx", {"*": _WORDS, "scales": _BYTES}),
    Layout("nvfp4", "mlx", {"*": _WORDS, "scales": _BYTES}),
    Layout("nvfp4", "mlx", {"*": _WORDS, "scales": _BYTES, "global_scale": _FLOAT}, global_scale="amax"),
    # torchao
    Layout("fp8", "torchao torchao:fp8", {"_*_qdata": _FP8, "_*_scale": _FLOAT}),
    Layout("mxfp8", "torchao:mxfp8", {"_*_qdata": _FP8, "_*_scale": E8M0}, needs_scheme=True),
    Layout("mxfp4", "torchao:mxfp4", {"_*_qdata": _NIBBLES, "_*_scale": E8M0}, needs_scheme=True),
    Layout("nvfp4", "torchao:nvfp4-one-level", _TORCHAO_NVFP4, needs_scheme=True),
    Layout("nvfp4", "torchao:nvfp4", _TORCHAO_NVFP4 | {"_*_per_tensor_scale": _FLOAT}, needs_scheme=True),
)


@functools.lru_cache(maxsize=256)
def layouts_with(dtypes: frozenset[tuple[str, str]], schemes: frozenset[str]) -> list[Layout]:
    """List the layouts that the schemes allow, and that have these patterns and dtypes, and perhaps more."""
    return [
        layout
        for layout in LAYOUTS
        if (schemes.intersection(layout.schemes.split()) if schemes else not layout.needs_scheme)
        and all(dtype in layout.dtypes.get(pattern, ()) for pattern, dtype in dtypes)
    ]
