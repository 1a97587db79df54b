"""Sharing out a compiled loop among an OpenMP team, with no Python in between."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_I32, _POINTER = ir.IntType(32), ir.IntType(8).as_pointer()
_MEMBER = ir.FunctionType(ir.VoidType(), [_POINTER])
_GOMP_PARALLEL = ir.FunctionType(ir.VoidType(), [_MEMBER.as_pointer(), _POINTER, _I32, _I32])
# The job that members read: its shares, how many have been taken and have finished, and what to call.
_SHARES, _TAKEN, _FINISHED, _LOOP, _ARGUMENTS = range(5)


@intrinsic
def run_shares(_: Any, start: Any, threads: Any, shares: Any, loop: Any, arguments: Any) -> Any:
    """Call `loop(share, *arguments)` for each share, and return how many of those calls did not raise.

    `start` is the address of `GOMP_parallel`. With one share, only the caller's thread works.
    `loop` is an address too, since Numba would compile a function that it calls by name a second time.
    Its signature must be exactly those types, and it must return nothing.
    """

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        address, size, count, called, given = values
        job = cgutils.make_anonymous_struct(builder, [count, count.type(0), count.type(0), called, given])
        job = cgutils.alloca_once_value(builder, job)
        member = _member(context, builder.module, (types.intp, *arguments), job.type)
        untyped = builder.bitcast(job, _POINTER)
        with builder.if_else(builder.icmp_signed(">", count, count.type(1))) as (together, alone):
            with together:
                parallel = builder.inttoptr(address, _GOMP_PARALLEL.as_pointer())
                builder.call(parallel, [member, untyped, size, _I32(0)])
            with alone:
                builder.call(member, [untyped])
        return builder.load(cgutils.gep_inbounds(builder, job, 0, _FINISHED))

    return types.intp(types.intp, types.int32, types.intp, types.intp, arguments), generate


def _member(context: Any, module: Any, kinds: tuple, job_type: Any) -> Any:
    """Define what each thread runs: it takes shares until none is left."""
    member = ir.Function(module, _MEMBER, module.get_unique_name("team_member"))
    member.linkage = "internal"
    entry, take, work, end = (member.append_basic_block() for _ in range(4))
    builder = ir.IRBuilder(entry)
    job = builder.bitcast(member.args[0], job_type)
    fields = [cgutils.gep_inbounds(builder, job, 0, field) for field in range(_ARGUMENTS + 1)]
    shares, arguments = builder.load(fields[_SHARES]), builder.load(fields[_ARGUMENTS])
    builder.branch(take)

    builder.position_at_end(take)
    share = builder.atomic_rmw("add", fields[_TAKEN], shares.type(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", share, shares), work, end)

    builder.position_at_end(work)
    kind = context.call_conv.get_function_type(types.void, kinds)
    loop = builder.inttoptr(builder.load(fields[_LOOP]), kind.as_pointer())
    operands = [share, *cgutils.unpack_tuple(builder, arguments)]
    status, _ = context.call_conv.call_function(builder, loop, types.void, kinds, operands)
    builder.atomic_rmw("add", fields[_FINISHED], builder.zext(status.is_ok, shares.type), "monotonic")
    builder.branch(take)

    builder.position_at_end(end)
    builder.ret_void()
    return member
