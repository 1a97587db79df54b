"""The two things that the specialiser needs from LLVM itself. Both work on the CPU and the GPU."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic


@intrinsic
def request_unrolling(_: Any) -> Any:
    """As the last statement of a loop, tag the branch back to its head, which Numba emits next."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        def tagged_branch(target: ir.Block) -> ir.Instruction:
            del builder.branch
            module, branch = builder.module, builder.branch(target)
            loop = ir.MDValue(module, [], name=str(len(module.metadata)))
            loop.operands = (loop, module.add_metadata(["llvm.loop.unroll.full"]))
            branch.set_metadata("llvm.loop", loop)
            return branch

        builder.branch = tagged_branch
        return context.get_dummy_value()

    return types.void(), generate


@intrinsic(prefer_literal=True)
def allocate_registers(_: Any, count: Any, dtype: Any) -> Any:
    """Return a bare pointer to items on the stack, which compiles faster than a local array."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        item = context.get_data_type(dtype.instance_type)
        with builder.goto_entry_block():
            items = builder.alloca(ir.ArrayType(item, count.literal_value))
        return builder.bitcast(items, item.as_pointer())

    return types.CPointer(dtype.instance_type)(count, dtype), generate
