"""Finding the narrow-float instructions in a cubin's code."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from numbafp4_patch.cubin import INSTRUCTION_BYTES, Cubin, CubinError, read
from numbafp4_patch.encodings import BITS, ENCODINGS, F2FP, Encoding

_FIRST_BYTES = re.compile(b"[" + b"".join(b"\\x%02x" % (e.opcode & 0xFF) for e in ENCODINGS) + b"]")


@dataclass(frozen=True)
class Instruction:
    """`offset` is in bytes from the start of the kernel, as nvdisasm prints it.

    `formats` has `"a"` and `"b"` for a multiply, and `"scales"` too for OMMA; for a convert it has
    `"destination"` and `"source"`.
    """

    kernel: str
    offset: int
    opcode: str
    formats: Mapping[str, str]
    modifiers: tuple[str, ...]

    def __str__(self) -> str:
        return " ".join(
            [self.opcode, *(f"{key}={name}" for key, name in self.formats.items()), *self.modifiers]
        )


class Found(NamedTuple):
    kernel: str
    offset: int
    position: int  # in the file
    encoding: Encoding
    word: int

    def describe(self) -> Instruction:
        formats = {name: field.read(self.word) for name, field in self.encoding.operands.items()}
        modifiers = filter(None, (field.read(self.word) for field in self.encoding.modifiers.values()))
        return Instruction(self.kernel, self.offset, self.encoding.name, formats, tuple(modifiers))


def list_instructions(cubin: bytes) -> list[Instruction]:
    """Return every `mma.sync` and convert on FP8, FP6 or FP4, for sm_89, 90, 100, 103, 120 or 121.

    Converts among float32, float16, bfloat16 and E8M0 are left out.
    """
    return [found.describe() for found in find(cubin, read(cubin))]


def find(data: bytes, cubin: Cubin) -> Iterator[Found]:
    generation = int(cubin.architecture.strip("sm_a"))
    encodings = [encoding for encoding in ENCODINGS if generation in encoding.generations]
    if not encodings:
        known = ", ".join(f"sm_{number}" for number in F2FP.generations)
        raise CubinError(
            f"the cubin is for {cubin.architecture}, but instructions are known only for {known}"
        )
    for kernel, start, end in cubin.code:
        for match in _FIRST_BYTES.finditer(data[start:end:INSTRUCTION_BYTES]):
            position = start + match.start() * INSTRUCTION_BYTES
            word = int.from_bytes(data[position : position + INSTRUCTION_BYTES], "little")
            for encoding in encodings:
                if word & encoding.opcode_mask == encoding.opcode and _is_narrow(encoding, word):
                    yield Found(kernel, position - start, position, encoding, word)


def _is_narrow(encoding: Encoding, word: int) -> bool:
    return encoding is not F2FP or any(field.read(word) in BITS for field in encoding.operands.values())
