"""Declaring an instruction: one Python function is both its model and, in a kernel, its PTX."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from numbafp4.compat import Function, lower_on_gpu
from numbafp4.device.ptx.architectures import ARCHITECTURES


@dataclass(frozen=True)
class Operand:
    """One register, or with `* n` a tuple of them."""

    constraint: str
    scalar: Any
    count: int | None = None
    is_array: bool = False  # they come from `registers`, and are updated where they are

    def __mul__(self, count: int) -> "Operand":
        return replace(self, count=count)

    @property
    def numba_type(self) -> Any:
        if self.is_array:
            return types.CPointer(self.scalar)
        return self.scalar if self.count is None else types.UniTuple(self.scalar, self.count)

    @property
    def registers(self) -> int:
        return self.count or 1


B32 = Operand("r", types.int32)
B64 = Operand("l", types.int64)
F32 = Operand("f", types.float32)

# Not PTX. Only our toolchain removes it, so a stand-in that would go unpatched cannot be assembled.
PATCH_GUARD = "this_format_needs_numbafp4_experimental_kernel;"
_MARK = re.compile(r"/\* (\S+) needs (.+?) \*/")
_SPELLING = re.compile(r"/\* (\S+) spells (\w+) (\w+) for (\w+) \*/")


class Spelling(NamedTuple):
    """The text gives one operand's format in this way. A stand-in is patched after assembly."""

    opcode: str
    operand: str
    spelled: str
    meant: str


def instruction(
    text: str,
    *,
    takes: tuple[Operand, ...] = (),
    gives: Operand | None = None,
    updates: Operand | None = None,
    on: tuple[str, ...] = ARCHITECTURES,
    pure: bool = False,
    spellings: tuple[Spelling, ...] = (),
) -> Callable[[Function], Function]:
    """Declare the decorated function, which is the instruction's model, to compile to `text`.

    `$0, $1, ...` number the result's registers and then those of `takes`. An operand that the
    instruction `updates` in place is the function's first argument and, unless it is an array, its
    result. A `pure` instruction may be moved, merged or dropped; any other keeps its order with memory
    accesses.
    """
    result = gives or updates
    operands = (updates, *takes) if updates else takes
    returned = result.numba_type if result and not result.is_array else types.void
    signature = returned(*[operand.numba_type for operand in operands])
    constraints = [f"={result.constraint}"] * result.registers if result else []
    constraints += [operand.constraint for operand in takes for _ in range(operand.registers)]
    constraints += [str(tied) for tied in range(updates.registers)] if updates else []
    constraints += [] if pure else ["~{memory}"]

    def declare(model: Function) -> Function:
        # Numba caches device functions across architectures, so the check reads the finished PTX.
        marked = f"{text} /* {model.__name__} needs {' '.join(on)} */"
        marked += "".join(" /* {} spells {} {} for {} */".format(*spelling) for spelling in spellings)
        if any(spelling.spelled != spelling.meant for spelling in spellings):
            marked += f" {PATCH_GUARD}"

        def generate(context: Any, builder: Any, _: Any, arguments: list[Any]) -> Any:
            values = [_registers(builder, value, o) for value, o in zip(arguments, operands, strict=True)]
            ordered = values[1:] + values[:1] if updates else values
            inputs = [register for registers in ordered for register in registers]
            kind = ir.FunctionType(_llvm_result(context, result), [value.type for value in inputs])
            assembly = ir.InlineAsm(kind, marked, ",".join(constraints), side_effect=not pure)
            call = builder.call(assembly, inputs, attrs=() if pure else ("convergent",))
            if result is None:
                return context.get_dummy_value()
            if result.count is None:
                return call
            registers = (
                [builder.extract_value(call, i) for i in range(result.count)] if result.count > 1 else [call]
            )
            if result.is_array:
                for register, item in zip(
                    registers, _items(builder, arguments[0], result.count), strict=True
                ):
                    builder.store(register, item)
                return context.get_dummy_value()
            return context.make_tuple(builder, result.numba_type, registers)

        lower_on_gpu(model, signature, generate)
        return model

    return declare


def register_list(first: int, count: int) -> str:
    """Return `{$first, ...}`, PTX's spelling of a vector operand."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def check_architecture(ptx: str, architecture: str) -> None:
    for name, supported in set(_MARK.findall(ptx)):
        if architecture not in supported.split():
            raise ValueError(f"the instruction {name} does not exist on {architecture}, only on {supported}")


def stand_ins(ptx: str) -> list[Spelling]:
    """List what a kernel needs patched. A patch changes every match, so a spelling has one meaning."""
    meanings: dict[tuple[str, ...], Spelling] = {}
    for spelling in sorted({Spelling(*found) for found in _SPELLING.findall(ptx)}):
        if (other := meanings.setdefault(spelling[:3], spelling)) != spelling:
            raise ValueError(
                f"one kernel cannot have both {other.meant} and {spelling.meant} as operand "
                f"{spelling.operand!r} of {spelling.opcode}, since PTX spells both as {spelling.spelled}"
            )
    return [spelling for spelling in meanings.values() if spelling.spelled != spelling.meant]


def _registers(builder: Any, value: Any, operand: Operand) -> list[Any]:
    if operand.count is None:
        return [value]
    if operand.is_array:
        return [builder.load(item) for item in _items(builder, value, operand.count)]
    return [builder.extract_value(value, i) for i in range(operand.count)]


def _items(builder: Any, pointer: Any, count: int) -> list[Any]:
    return [builder.gep(pointer, [ir.IntType(32)(i)]) for i in range(count)]


def _llvm_result(context: Any, result: Operand | None) -> Any:
    if result is None:
        return ir.VoidType()
    scalar = context.get_value_type(result.scalar)
    return scalar if result.registers == 1 else ir.LiteralStructType([scalar] * result.registers)
