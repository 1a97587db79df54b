"""Hopper's transaction barriers, bulk copies (TMA), clusters, register handover and dependent launch."""

import functools
from collections.abc import Callable

from numbafp4.arithmetic.primitives import Int
from numbafp4.device.ptx.architectures import FROM_HOPPER, HOPPER
from numbafp4.device.ptx.assembly import B32, B64, instruction, no_model

# Numba cannot declare an aligned by-value parameter, so the compiler adds this one to a kernel's text.
TENSOR_MAP_PARAMETER = ".param .align 64 .b8 tensor_map[128]"

_COMPLETES_ON_BARRIER = "shared::cluster.global.mbarrier::complete_tx::bytes"


@instruction("mbarrier.init.shared::cta.b64 [$0], $1;", takes=(B32, B32), on=FROM_HOPPER)
def barrier_init(barrier: Int, arrivals: Int) -> None:
    no_model()


@instruction("fence.proxy.async.shared::cta;", on=FROM_HOPPER)
def fence_async_proxy() -> None:
    """Make this thread's writes to shared memory visible to the copy engine."""
    no_model()


@instruction("mbarrier.arrive.shared::cta.b64 _, [$0];", takes=(B32,), on=FROM_HOPPER)
def barrier_arrive(barrier: Int) -> None:
    no_model()


@instruction("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", takes=(B32, B32), on=FROM_HOPPER)
def barrier_expect(barrier: Int, size: Int) -> None:
    """Arrive, and hold the phase open until copies have delivered `size` bytes."""
    no_model()


@instruction(
    "{ .reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra W; }",
    takes=(B32, B32),
    on=FROM_HOPPER,
)
def barrier_wait(barrier: Int, parity: Int) -> None:
    no_model()


@instruction(
    "{ .reg .pred p; .reg .b64 first, normal; setp.ne.s32 p, $1, 0; "
    "createpolicy.fractional.L2::evict_first.b64 first; createpolicy.fractional.L2::evict_normal.b64 normal; "
    "selp.b64 $0, first, normal, p; }",
    takes=(B32,),
    gives=B64,
    on=FROM_HOPPER,
    pure=True,
)
def cache_policy(read_once: Int) -> Int:
    """For `copy_bytes`. What is read once is evicted from L2 first, which leaves room for the rest."""
    no_model()


@instruction(
    f"cp.async.bulk.{_COMPLETES_ON_BARRIER}.L2::cache_hint [$0], [$1], $2, [$3], $4;",
    takes=(B32, B64, B32, B32, B64),
    on=FROM_HOPPER,
)
def copy_bytes(target: Int, source: Int, size: Int, barrier: Int, policy: Int) -> None:
    no_model()


@instruction(
    f"cp.async.bulk.tensor.2d.{_COMPLETES_ON_BARRIER} [$0], [$1, {{$2, $3}}], [$4];",
    takes=(B32, B64, B32, B32, B32),
    on=FROM_HOPPER,
)
def copy_box(target: Int, tensor_map: Int, column: Int, row: Int, barrier: Int) -> None:
    """Copy one box of a matrix; what lies outside the matrix arrives as zeros."""
    no_model()


@instruction(
    f"{{ .reg .b16 blocks; mov.b16 blocks, 3; cp.async.bulk.tensor.2d.{_COMPLETES_ON_BARRIER}"
    ".multicast::cluster [$0], [$1, {$2, $3}], [$4], blocks; }",
    takes=(B32, B64, B32, B32, B32),
    on=HOPPER,
)
def copy_box_to_pair(target: Int, tensor_map: Int, column: Int, row: Int, barrier: Int) -> None:
    """The same, to that place and that barrier in both blocks of a cluster, for one reading of L2."""
    no_model()


@instruction(
    "{ .reg .pred p; .reg .b32 remote; setp.lt.s32 p, $1, 2; @p mapa.shared::cluster.u32 remote, $0, $1; "
    "@p mbarrier.arrive.shared::cluster.b64 _, [remote]; }",
    takes=(B32, B32),
    on=FROM_HOPPER,
)
def barrier_arrive_in_pair(barrier: Int, block: Int) -> None:
    """At that barrier in block 0 or 1 of the cluster. A higher number does nothing."""
    no_model()


@instruction(
    "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;",
    on=FROM_HOPPER,
)
def sync_cluster() -> None:
    """Until every thread of the cluster is here, and can use the barriers that the others initialised."""
    no_model()


@instruction("{ .reg .u64 t; mov.u64 t, tensor_map; cvta.param.u64 $0, t; }", gives=B64, pure=True)
def tensor_map_address() -> Int:
    no_model()


@instruction("prefetch.tensormap [$0];", takes=(B64,), on=FROM_HOPPER)
def prefetch_tensor_map(tensor_map: Int) -> None:
    no_model()


@instruction("{ .reg .pred p; elect.sync _|p, -1; selp.b32 $0, 1, 0, p; }", gives=B32, on=FROM_HOPPER)
def elected() -> Int:
    """1 in a single lane of the warp, in a way that tells ptxas so."""
    no_model()


@instruction("griddepcontrol.wait;", on=FROM_HOPPER)
def wait_for_earlier_kernels() -> None:
    """A kernel launched to overlap its predecessor may touch global memory only after this."""


@instruction("griddepcontrol.launch_dependents;", on=FROM_HOPPER)
def admit_next_kernel() -> None:
    """Models run one kernel at a time, so neither of these has anything to do there."""


@functools.cache
def set_registers(direction: str, count: int) -> Callable[[], None]:
    """Raise (`"inc"`) or lower (`"dec"`) the registers of each thread in the warpgroup to `count`."""

    @instruction(f"setmaxnreg.{direction}.sync.aligned.u32 {count};", on=HOPPER)
    def setmaxnreg() -> None:
        no_model()

    return setmaxnreg
