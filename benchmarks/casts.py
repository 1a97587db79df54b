"""Encoding and quantising a bfloat16 matrix on a GPU, and back, as shares of a plain kernel's bandwidth."""

import argparse
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch

import numbafp4 as nf
import numbafp4_reference as reference
from benchmarks.cast_peers import peer_calls
from benchmarks.gpu_timing import microseconds
from benchmarks.report import print_row, versions, write_json

_STOCHASTIC, _FAST = {"rounding": "stochastic", "seed": 1}, {"rounding": "stochastic_fast", "seed": 1}
_AMAX = {"amax": 7.0}
_ENCODED = [("e4m3", {}), ("e5m2", {}), ("e3m4", {}), ("e4m3", _STOCHASTIC), ("e4m3", _FAST)]
_QUANTIZED = [
    *[
        (name, {})
        for name in ("mxfp8", "mxfp8_e5m2", "mxfp8_e3m4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4", "mxfp4_e0m3")
    ],
    ("mxfp4", {"block": 16}),
    ("nvfp4", _AMAX),
    ("nvfp4_e0m3", _AMAX),
    ("nvfp4", _AMAX | {"block": (16, 16)}),
    ("nvfp4", _AMAX | {"hadamard": True}),
    *[("fp8", {"block": block}) for block in ("row", 128, (128, 128))],
    *[(name, options | {"axis": 0}) for name, options in (("mxfp8", {}), ("mxfp4", {}), ("nvfp4", _AMAX))],
    *[("nvfp4", _AMAX | {"recipe": recipe}) for recipe in ("modelopt", "four-over-six")],
    *[
        (name, options | mode)
        for name, options in (("mxfp8", {}), ("mxfp4", {}), ("nvfp4", _AMAX))
        for mode in (_STOCHASTIC, _FAST)
    ],
    # These two read their input twice, and only one reading is counted.
    ("nvfp4", {}),
    ("fp8", {}),
]
_FAKED = [
    *[
        (name, options | extra)
        for name, options in (("mxfp8", {}), ("mxfp4", {}), ("nvfp4", _AMAX))
        for extra in ({}, _STOCHASTIC, {"hadamard": True})
    ],
    ("nvfp4", _AMAX | {"block": (16, 16)}),
    ("fp8", {"block": 128}),
    ("nvfp4", {}),
]
_CHECKED = 16


class Case(NamedTuple):
    name: str
    call: Callable[[], Any]
    size: int  # bytes read plus written


def _label(format: str, options: dict[str, Any]) -> str:
    return " ".join(
        [
            format,
            *(key if key == "amax" else f"{key}={value}" for key, value in options.items() if key != "seed"),
        ]
    )


def _host(tensor: torch.Tensor) -> np.ndarray:
    return tensor.float().cpu().numpy() if tensor.is_floating_point() else tensor.cpu().numpy()


def cases(x: torch.Tensor) -> Iterator[Case]:
    """Each result's first rows are checked against the reference. They hold the largest magnitude."""
    head, out = _host(x[:_CHECKED]), torch.empty_like(x)
    for format, options in _ENCODED:
        call = functools.partial(nf.encode, x, format, **options)
        codes, rounding = call(), options.get("rounding", "nearest")
        bits = reference.random_bits(head.shape, rounding, options["seed"]) if options else None
        expected = reference.encode(head, format, rounding=rounding, random_bits=bits)
        np.testing.assert_array_equal(_host(codes[:_CHECKED]), expected)
        yield Case(f"encode {_label(format, options)}", call, x.nbytes + codes.nbytes)
        if not options:
            call = functools.partial(nf.decode, codes, format, dtype=x.dtype, out=out)
            np.testing.assert_array_equal(_host(call()[:_CHECKED]), reference.decode(expected, format))
            yield Case(f"decode {format}", call, x.nbytes + codes.nbytes)
    for format, options in _QUANTIZED:
        rows = 128 if options.get("block") == (128, 128) else _CHECKED
        part = np.s_[:, :rows] if "axis" in options else np.s_[:rows]
        call = functools.partial(nf.quantize, x, format, **options)
        q, expected = call(), reference.quantize(_host(x[part]), format, **options)
        np.testing.assert_array_equal(_host(q.data[:rows]), expected.data)
        yield Case(f"quantize {_label(format, options)}", call, x.nbytes + q.nbytes)
        if not {"rounding", "recipe"} & set(options) and (format, options) != ("nvfp4", {}):
            call = functools.partial(nf.dequantize, q, dtype=x.dtype, out=out)
            values = reference.dequantize(expected).astype(ml_dtypes.bfloat16).astype(np.float32)
            np.testing.assert_array_equal(_host(call()[part]), values)
            label = _label(format, {key: value for key, value in options.items() if key != "amax"})
            yield Case(f"dequantize {label}", call, x.nbytes + q.nbytes)
    for format in ("mxfp8", "mxfp4", "nvfp4"):
        q, wide = nf.quantize(x, format), torch.empty_like(x, dtype=torch.float32)
        call = functools.partial(nf.dequantize, q, out=wide)
        np.testing.assert_array_equal(
            _host(call()[:_CHECKED]), reference.dequantize(reference.quantize(head, format))
        )
        yield Case(f"dequantize {format} to float32", call, wide.nbytes + q.nbytes)
    for format, options in _FAKED:
        call = functools.partial(nf.fake_quantize, x, format, out=out, **options)
        values = reference.dequantize(reference.quantize(head, format, **options)).astype(ml_dtypes.bfloat16)
        np.testing.assert_array_equal(_host(call()[:_CHECKED]), values.astype(np.float32))
        yield Case(f"fake_quantize {_label(format, options)}", call, 2 * x.nbytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=16384)
    parser.add_argument("--no-peers", action="store_true", help="they take a minute to compile")
    parser.add_argument("--json", type=Path, default=Path("results/casts.json"))
    options = parser.parse_args()

    torch.manual_seed(0)
    x = torch.randn(options.size, options.size, device="cuda", dtype=torch.bfloat16)
    x[0, 0] = _AMAX["amax"]
    negated = torch.empty_like(x)
    ceiling = 2 * x.nbytes / microseconds([lambda: torch.neg(x, out=negated)])
    print(f"a plain read-and-write kernel (torch.neg) moves {ceiling / 1e6:.3f} TB/s")
    peers = {} if options.no_peers else peer_calls(x)

    print_row("", "us", "% of plain", widths=(48,))
    results = []
    for name, call, size in cases(x):
        ours = microseconds([call])
        theirs = {peer: microseconds([other]) for peer, other in peers.get(name, {}).items()}
        others = ", ".join(f"{peer} {time:.0f} us" for peer, time in theirs.items())
        print_row(name, ours, 100 * size / ours / ceiling, others, widths=(48,))
        results.append({"case": name, "microseconds": ours, "share": size / ours / ceiling, "peers": theirs})
    software = versions("numba-cuda", "torch", "triton", "torchao")
    record = {"gpu": torch.cuda.get_device_name(), "versions": software, "bytes_per_microsecond": ceiling}
    write_json(options.json, record | {"cases": results})


if __name__ == "__main__":
    main()
