"""Writing a tile through shared memory, from which TMA stores it under the next tile's multiplies.

Plain stores would hold every consumer until L2 had taken the whole tile.
"""

from dataclasses import dataclass
from typing import Any

from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.device.ptx import asynchronous as tma
from numbafp4.device.ptx.memory import load_words, shared_base, store_words
from numbafp4.device.ptx.warp import from_lane, sync_threads
from numbafp4.device.specialise import device, inline
from numbafp4.kernels.gemm.epilogues import Target, TileWriter
from numbafp4.kernels.gemm.problem import WARPGROUP, Params, Role, Work, seat
from numbafp4.kernels.grid import udiv

BOX_ROWS = 8


@inline
def reclaim(role: Role) -> None:
    """Wait until nothing reads the warpgroup's scratch memory."""
    tma.wait_for_stores()
    sync_threads(1 + role.n_block, WARPGROUP)


@dataclass(frozen=True)
class StagedWriter(TileWriter):
    offset: int  # of room for 128 bytes of each token and n_block

    @device
    def place(self, role: Role, row: Int, byte: Int) -> Int:
        size = self.epilogue.row_bytes
        swizzle = row * size >> 3 & size - 16
        return i32(
            shared_base() + self.offset + role.n_block * (128 * self.m) + row * size + (byte ^ swizzle)
        )

    @device
    def write(
        self, params: Params, work: Work, target: Any, role: Role, held: tuple, acc: Any, first: int
    ) -> None:
        epilogue = self.epilogue
        half, reader = seat(role.thread, epilogue.halves)
        byte = (reader >> 2) * (4 * epilogue.halves // epilogue.channels_per_item)
        own, target = self.place(role, 2 * (role.thread & 3) + half, byte), epilogue.prepare(params, target)
        reclaim(role)
        self.store_all(
            work,
            Target(own, 0, target.rows, half, target.scales, target.biases),
            role.thread,
            held,
            acc,
            first,
        )
        tma.fence_async_proxy()
        sync_threads(1 + role.n_block, WARPGROUP)
        column, row = (
            i32((work.n_block + role.n_block) * (epilogue.row_bytes // 2)),
            from_lane(role.thread >> 5, 0) * BOX_ROWS,
        )
        while row + BOX_ROWS <= work.rows:  # the warps take boxes in turn
            if tma.elected():
                tma.store_box(params.out.matrix, column, work.row + row, self.place(role, row, 0))
            row = row + 4 * BOX_ROWS
        self.store_last_rows(params, work, role, column)

    @device
    def store_last_rows(self, params: Params, work: Work, role: Role, column: Int) -> None:
        """A box for them would reach into the next expert's rows."""
        chunks, columns = (
            self.epilogue.row_bytes // 16,
            udiv(params.problem.n, self.epilogue.channels_per_item),
        )
        row, chunk = (work.rows & -BOX_ROWS) + udiv(role.thread, chunks), role.thread & chunks - 1
        if row < work.rows and column + 8 * chunk < columns:
            address = params.out.address + 2 * ((work.row + row) * columns + column + 8 * chunk)
            store_words("global", 4)(address, load_words("shared", 4)(self.place(role, row, 16 * chunk)))
