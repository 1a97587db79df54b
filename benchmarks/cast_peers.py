"""Other libraries' GPU casts, by the name of the case that each does the same work as."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

Call = Callable[[], Any]
_E4M3 = torch.float8_e4m3fn


def _compiled(function: Callable[..., Any], *arguments: Any) -> Call:
    return functools.partial(torch.compile(function, fullgraph=True, dynamic=False), *arguments)


def _torch(x: torch.Tensor) -> Iterator[tuple[str, Call]]:
    yield "encode e4m3", _compiled(lambda x: x.clamp(-448, 448).to(_E4M3), x)
    yield "decode e4m3", _compiled(lambda codes: codes.to(torch.bfloat16), x.to(_E4M3))


def _torchao(x: torch.Tensor) -> Iterator[tuple[str, Call]]:
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    quantize = _compiled(lambda x: to_mx(x, _E4M3, 32), x)
    yield "quantize mxfp8", quantize
    yield (
        "dequantize mxfp8",
        _compiled(lambda s, codes: to_dtype(codes, s, _E4M3, 32, torch.bfloat16), *quantize()),
    )
    scale = per_tensor_amax_to_scale(x.abs().max())
    yield "quantize nvfp4 amax", _compiled(lambda x, scale: nvfp4_quantize(x, 16, scale), x, scale)


def _triton_kernels(x: torch.Tensor) -> Iterator[tuple[str, Call]]:
    from triton_kernels.numerics_details.mxfp import downcast_to_mxfp, upcast_from_mxfp

    for format, dtype in (("mxfp4", torch.uint8), ("mxfp8", _E4M3)):
        quantize = functools.partial(downcast_to_mxfp, x, dtype, axis=-1)
        yield f"quantize {format}", quantize
        yield (
            f"dequantize {format}",
            functools.partial(upcast_from_mxfp, *quantize(), torch.bfloat16, axis=-1),
        )


def peer_calls(x: torch.Tensor) -> dict[str, dict[str, Call]]:
    calls: dict[str, dict[str, Call]] = defaultdict(dict)
    for peer, offer in {
        "torch.compile": _torch,
        "torchao, compiled": _torchao,
        "triton_kernels": _triton_kernels,
    }.items():
        try:
            for case, call in offer(x):
                calls[case][peer] = call
        except ImportError as error:
            print(f"skipping {peer}: {error}")
    return calls
