"""Quantise a chunked Dask array to the bytes that one call would give, stochastic rounding included.

Two things span chunks. NVFP4's global scale needs the whole matrix's largest magnitude, and stochastic
rounding needs each chunk's position in the whole.
"""

import dask
import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster

import numbafp4 as nf


def quantize_chunks(x: da.Array, format: str, *, rounding: str = "nearest", seed: int | None = None) -> list:
    """A delayed QuantizedArray for each run of rows of a finite matrix, in an MX or NVFP4 format."""
    x, options = x.rechunk({1: -1}), {"rounding": rounding}
    if nf.get_format(format).has_global_scale:
        options["amax"] = abs(x.astype(np.float32)).max()
    first_rows = np.cumsum([0, *x.chunks[0][:-1]])
    positions = [
        {"seed": seed, "offset": int(row) * x.shape[1]} if "stochastic" in rounding else {}
        for row in first_rows
    ]
    return [
        dask.delayed(nf.quantize)(chunk, format, **options, **position)
        for chunk, position in zip(x.to_delayed().ravel(), positions, strict=True)
    ]


def joined(parts: list[nf.QuantizedArray]) -> nf.QuantizedArray:
    first = parts[0]
    data, scales = np.concatenate([q.data for q in parts]), np.concatenate([q.scales for q in parts])
    return nf.QuantizedArray(
        first.format, data, scales, first.global_scale, shape=(len(data), first.shape[1])
    )


def main() -> None:
    x = da.random.default_rng(0).standard_normal((3000, 1001), chunks=(701, 400))
    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster, Client(cluster):
        for format, options in [("mxfp4", {}), ("nvfp4", {"rounding": "stochastic", "seed": 7})]:
            q = joined(dask.compute(*quantize_chunks(x, format, **options)))
            whole = nf.quantize(x.compute(), format, **options)
            for part in ("data", "scales", "global_scale"):
                np.testing.assert_array_equal(getattr(q, part), getattr(whole, part))
            print(f"{q} from {x.numblocks[0]} chunks has the bytes of one call")


if __name__ == "__main__":
    main()
