"""Which products the GEMV takes, and with which tile. The limits were measured on an H100."""

from numbafp4.arithmetic.primitives import ceil_div
from numbafp4.device.ptx.mma import BF16
from numbafp4.kernels.gemm.epilogues import FLOAT_DTYPES
from numbafp4.kernels.gemm.gemv import Gemv, MixingGemv, RoutedRows, gemv, mixing_gemv
from numbafp4.kernels.gemm.gemv_tiles import MIXING_TILE, MOST_ROWS, GemvTile, choose_tile
from numbafp4.kernels.gemm.layout import WARP_N
from numbafp4.kernels.gemm.plan import Plan
from numbafp4.kernels.gemm.product import Product
from numbafp4.kernels.grid import Overlap
from numbafp4.runtime.kernel import Kernel
from numbafp4.runtime.queue import Queue

DESCRIPTION = "the GEMV"
MOST_CHOICES = MIXING_TILE.warps
# With more weights than this to read, a persistent kernel is as fast. A block costs at least as this K does.
_MOST_WEIGHTS, _LEAST_K = 1 << 28, 2048
# So long a K with so few channels needs splitting among blocks.
_LONG_K, _FEW_CHANNELS = 8192, 1536
_MOST_EXPERTS = 1 << 12


def can_serve(product: Product) -> bool:
    """It copies whole chunks of a bfloat16 `x`, and would be slow to add up counts."""
    if product.is_transposed:
        return False
    x, has_counts = product.x, product.has_counts and not product.choices
    return x.types == BF16 and x.factors is None and x.order is None and product.k % 8 == 0 and not has_counts


def is_faster(rows: int, experts: int, n: int, k: int) -> bool:
    """With several experts each row reads its expert's weights, so few rows must have the same one."""
    is_few = rows <= MOST_ROWS if experts == 1 else 2 * rows <= experts <= _MOST_EXPERTS
    channels = n if experts == 1 else rows * n
    return (
        is_few
        and channels * max(k, _LEAST_K) <= _MOST_WEIGHTS
        and (k <= _LONG_K or channels >= _FEW_CHANNELS)
    )


def launch(queue: Queue, plan: Plan, forced: GemvTile | None = None, splits: int = 1) -> None:
    (parts, params, product), overlap = plan, Overlap.on(queue.gpu.architecture)
    m_blocks = product.rows if product.groups else ceil_div(product.rows, MOST_ROWS)
    top_k, shares = product.choices or (0, None)
    if shares:
        kernel = Kernel(mixing_gemv, MixingGemv(forced or MIXING_TILE, parts, overlap))
    else:
        tile = forced or choose_tile(
            parts, m_blocks * ceil_div(product.n, WARP_N), params.problem.k_tiles, queue.gpu
        )
        kernel = Kernel(gemv, Gemv(tile, parts, overlap))
    tile = kernel.spec.tile
    if (
        not can_serve(product)
        or tile.fragments < parts.epilogue.halves
        or splits > 1
        or (shares and top_k > tile.warps)
    ):
        raise ValueError(f"{tile} is forced, but cannot serve {parts} in {splits} splits")
    x = RoutedRows(params.x, top_k, shares, FLOAT_DTYPES.index(shares.dtype) if shares else 0)
    queue.launch(kernel, m_blocks * ceil_div(product.n, WARP_N * tile.fragments), params._replace(x=x))
