"""Rewriting the formats of instructions, and refusing what would give wrong numbers or a fault."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from numbafp4_patch.cubin import INSTRUCTION_BYTES, Cubin, CubinError, read
from numbafp4_patch.encodings import BITS, ENCODINGS, F2FP, HIDDEN, Encoding
from numbafp4_patch.instructions import Found, Instruction, find

# Elsewhere the same bits make an ordinary instruction, which would give wrong numbers and no error.
_ARCHITECTURES = ("sm_120a", "sm_121a")
_FP8 = {"e4m3", "e5m2"}


@dataclass(frozen=True)
class Rewrite:
    """Change one operand's format, in each instruction where it is `old`.

    Attributes:
        operand: `"a"` or `"b"` of a multiply, `"scales"` of OMMA, `"destination"` or `"source"`.
        old: The format to find, such as `"e5m2"`.
        new: The format to give it.
        opcode: Only in `"QMMA"`, `"QMMA.SF"`, `"OMMA.SF"` or `"F2FP"`. None is all that have both formats.
        marked: Only in converts compiled with `.relu`, which is taken as a mark and cleared.
    """

    operand: str
    old: str
    new: str
    _: KW_ONLY
    opcode: str | None = None
    marked: bool = False

    def __post_init__(self) -> None:
        opcodes = [encoding.name for encoding in ENCODINGS]
        if self.opcode not in (None, *opcodes):
            raise CubinError(f"opcode must be one of {', '.join(opcodes)}, not {self.opcode!r}")
        operands = list(dict.fromkeys(name for encoding in self._named() for name in encoding.operands))
        if self.operand not in operands:
            raise CubinError(f"operand must be one of {', '.join(operands)}, not {self.operand!r}")
        formats = ["e8m0", "e4m3"] if self.operand == "scales" else list(BITS)
        for name in (self.old, self.new):
            if name not in formats:
                raise CubinError(
                    f"the format of {self.operand} must be one of {', '.join(formats)}, not {name!r}"
                )
        if self.old == self.new:
            raise CubinError(f"{self} changes nothing")
        if self.marked and self.operand != "destination":
            raise CubinError(f"{self} cannot be marked: only a convert's destination can")
        if self.operand == "source" and {self.old, self.new} & set(HIDDEN):
            raise CubinError(f"{self} is not known to work: decode hidden formats in software")
        # QMMA takes each of its formats in a byte, but a convert packs them.
        if not self._encodings() or (F2FP in self._encodings() and BITS[self.old] != BITS[self.new]):
            raise CubinError(f"{self} is a change of width, or no such instruction has both formats")

    def __str__(self) -> str:
        return f"{self.operand} from {self.old} to {self.new}"

    def _named(self) -> list[Encoding]:
        return [encoding for encoding in ENCODINGS if self.opcode in (None, encoding.name)]

    def _encodings(self) -> list[Encoding]:
        fields = [(encoding, encoding.operands.get(self.operand)) for encoding in self._named()]
        return [
            encoding
            for encoding, field in fields
            if field and {self.old, self.new} <= set(field.names.values())
        ]


@dataclass(frozen=True)
class Change:
    """One instruction, and its position in the file."""

    before: Instruction
    after: Instruction
    position: int


class Patched(NamedTuple):
    cubin: bytes
    changes: list[Change]


def patch(
    cubin: bytes,
    rewrites: Iterable[Rewrite],
    *,
    kernels: Iterable[str] | None = None,
    any_architecture: bool = False,
) -> Patched:
    """Return a copy with the rewrites made all at once, so that two can swap formats. No other bit changes.

    Patch last: nvJitLink rebuilds multiplies from other sections, which silently undoes a patch.

    Args:
        cubin: For sm_120a or sm_121a, from any compiler.
        rewrites: Each must match at least one instruction.
        kernels: The names of those to patch, each of which must have a match. None is all.
        any_architecture: Accept other architectures, to change converts between e4m3 and e5m2 alone.

    Raises:
        CubinError: If the cubin is unusable, or a rewrite matches nothing or is known not to work.
    """
    parsed, rewrites = read(cubin), list(rewrites)
    if not all(isinstance(rewrite, Rewrite) for rewrite in rewrites):
        raise TypeError("rewrites must hold Rewrite objects")
    if not rewrites:
        raise CubinError("no rewrite was given")
    _check_architecture(parsed.architecture, rewrites, any_architecture)
    chosen = None if kernels is None else {kernels} if isinstance(kernels, str) else set(kernels)
    rewrites, result, changes = list(dict.fromkeys(rewrites)), bytearray(cubin), []
    used: set[Rewrite] = set()
    for found in find(cubin, parsed if chosen is None else _only(parsed, chosen)):
        before = found.describe()
        if matching := [rewrite for rewrite in rewrites if _matches(rewrite, found, before)]:
            changed = found._replace(word=_rewritten(found, matching))
            changes.append(Change(before, _checked(changed.describe(), before), found.position))
            result[found.position : found.position + INSTRUCTION_BYTES] = changed.word.to_bytes(
                INSTRUCTION_BYTES, "little"
            )
            used.update(matching)
    if unused := [rewrite for rewrite in rewrites if rewrite not in used]:
        raise CubinError(f"no instruction matches the rewrite of {unused[0]}")
    if untouched := (chosen or set()) - {change.before.kernel for change in changes}:
        raise CubinError(f"no instruction of the kernel {min(untouched)!r} matches")
    return Patched(bytes(result), changes)


def _check_architecture(architecture: str, rewrites: list[Rewrite], any_architecture: bool) -> None:
    if architecture in _ARCHITECTURES:
        return
    if not any_architecture:
        raise CubinError(
            f"the cubin is for {architecture}, but only {' and '.join(_ARCHITECTURES)} are patched"
        )
    for rewrite in rewrites:
        if rewrite.operand not in F2FP.operands or {rewrite.old, rewrite.new} != _FP8:
            raise CubinError(
                f"on {architecture} only converts between e4m3 and e5m2 can change, not {rewrite}"
            )


def _only(cubin: Cubin, kernels: set[str]) -> Cubin:
    if missing := kernels - {code.kernel for code in cubin.code}:
        examples = ", ".join(repr(code.kernel) for code in cubin.code[:5])
        raise CubinError(f"the cubin has no kernel {min(missing)!r}; its first are {examples}")
    return cubin._replace(code=[code for code in cubin.code if code.kernel in kernels])


def _matches(rewrite: Rewrite, found: Found, instruction: Instruction) -> bool:
    return (
        instruction.formats.get(rewrite.operand) == rewrite.old
        and found.encoding in rewrite._encodings()
        and (not rewrite.marked or "relu" in instruction.modifiers)
    )


def _rewritten(found: Found, rewrites: list[Rewrite]) -> int:
    if len({rewrite.operand for rewrite in rewrites}) < len(rewrites):
        raise CubinError(f"two rewrites change one operand at {found.offset:#x} in {found.kernel!r}")
    word = found.word
    for rewrite in rewrites:
        word = found.encoding.operands[rewrite.operand].write(word, rewrite.new)
        if rewrite.marked:
            word = F2FP.modifiers["relu"].write(word, "")
    return word


def _checked(after: Instruction, before: Instruction) -> Instruction:
    place, formats = f"{before} at {before.offset:#x} in {before.kernel!r}", set(after.formats.values())
    if "2X" in after.modifiers and "e0m3" in formats:
        raise CubinError(f"{place} cannot take e0m3, which faults with 2X scales: compile it with 4X")
    if "2X" in after.modifiers and "e4m3" in formats:
        raise CubinError(f"{place} cannot take e4m3 scales, which need 4X")
    if {"k16", "sparse"} & set(after.modifiers) and not formats <= _FP8:
        raise CubinError(f"{place} has a shape in which only e4m3 and e5m2 are known to work")
    return after
