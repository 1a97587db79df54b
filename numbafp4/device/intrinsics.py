"""What the specialiser needs from LLVM itself. All of it works on the CPU and the GPU."""

import operator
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


@intrinsic
def item_at(typing: Any, items: Any, index: Any) -> Any:
    """Return `items[index]`, by way of the stack if they are a tuple.

    Numba would switch on the index, and LLVM can then fail to unroll the loop that counts it.
    """
    if not isinstance(items, types.UniTuple):
        signature = typing.resolve_function_type(operator.getitem, (items, index), {})
        return signature and (signature, _plain_item)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            copy = builder.alloca(arguments[0].type)
        builder.store(arguments[0], copy)
        item = builder.load(builder.gep(copy, [ir.IntType(32)(0), arguments[1]], inbounds=True))
        if context.enable_nrt:
            context.nrt.incref(builder, items.dtype, item)
        return item

    return items.dtype(items, index), generate


def _plain_item(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return context.get_function(operator.getitem, signature)(builder, arguments)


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
