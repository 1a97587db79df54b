"""Where a thread is, exchanges in which all 32 lanes of a warp take part, and barriers among warps."""

from numbafp4.arithmetic.primitives import Float, Int, bits_of, float_of, i32
from numbafp4.device.ptx.assembly import B32, instruction
from numbafp4.device.ptx.machine import current_thread
from numbafp4.device.specialise import inline


@instruction("mov.u32 $0, %tid.x;", gives=B32, pure=True)
def thread_index() -> Int:
    return i32(current_thread.get().index)


@instruction("mov.u32 $0, %ctaid.x;", gives=B32, pure=True)
def block_index() -> Int:
    return i32(current_thread.get().block.index)


@instruction("mov.u32 $0, %nctaid.x;", gives=B32, pure=True)
def block_count() -> Int:
    return i32(current_thread.get().block.blocks)


@instruction("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", takes=(B32, B32), gives=B32)
def from_lane(value: Int, lane: Int) -> Int:
    return i32(current_thread.get().exchange(value)[lane & 31])


@inline
def float_from_lane(value: Float, lane: Int) -> Float:
    return float_of(from_lane(bits_of(value), lane))


@instruction("shfl.sync.up.b32 $0, $1, $2, 0, -1;", takes=(B32, B32), gives=B32)
def from_lower_lane(value: Int, distance: Int) -> Int:
    """Lanes that have no such neighbour keep their own value."""
    thread = current_thread.get()
    return i32(thread.exchange(value)[thread.lane - distance if thread.lane >= distance else thread.lane])


@instruction("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", takes=(B32, B32), gives=B32)
def from_partner_lane(value: Int, flipped: Int) -> Int:
    """Return the value of the lane whose number differs in the bits of `flipped`."""
    thread = current_thread.get()
    return i32(thread.exchange(value)[thread.lane ^ flipped])


@instruction("redux.sync.max.s32 $0, $1, -1;", takes=(B32,), gives=B32)
def warp_maximum(value: Int) -> Int:
    return i32(max(current_thread.get().exchange(int(value))))


@instruction("redux.sync.add.s32 $0, $1, -1;", takes=(B32,), gives=B32)
def warp_sum(value: Int) -> Int:
    return i32(sum(current_thread.get().exchange(int(value))))


@instruction("bar.sync $0, $1;", takes=(B32, B32))
def sync_threads(barrier: Int, count: Int) -> None:
    """Wait until `count` threads, in whole warps, have reached the numbered barrier."""
    thread = current_thread.get()
    thread.stores.clear()
    thread.gather(("barrier", int(barrier)), int(count))


@instruction("bar.warp.sync -1;")
def sync_warp() -> None:
    current_thread.get().exchange(None)
