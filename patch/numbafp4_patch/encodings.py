"""The fields of the narrow-float instructions. An instruction is a little-endian word of 128 bits."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Field:
    """`bits` are lowest first, and `names` has an entry for each value that is known."""

    bits: tuple[int, ...]
    names: Mapping[int, str]

    def read(self, word: int) -> str:
        value = sum((word >> bit & 1) << place for place, bit in enumerate(self.bits))
        return self.names.get(value, f"unknown{value}")

    def write(self, word: int, name: str) -> int:
        value = next(value for value, known in self.names.items() if known == name)
        for place, bit in enumerate(self.bits):
            word = word & ~(1 << bit) | (value >> place & 1) << bit
        return word


@dataclass(frozen=True)
class Encoding:
    name: str
    opcode: int
    opcode_mask: int
    generations: tuple[int, ...]  # the SM numbers on which the opcode has this meaning
    operands: Mapping[str, Field]
    modifiers: Mapping[str, Field]


# Of the elements that a patch may touch. PTX cannot spell the hidden ones.
BITS = {"e4m3": 8, "e5m2": 8, "e3m4": 8, "e3m2": 6, "e2m3": 6, "e2m1": 4, "e0m3": 4}
HIDDEN = ("e3m4", "e0m3")

_BYTES = dict(enumerate(("e4m3", "e5m2", "e3m4", "e3m2", "e2m3", "e2m1")))
_NIBBLES = {0: "e2m1", 1: "e0m3"}
_DESTINATIONS = {
    0: "f16",
    1: "bf16",
    2: "e0m3",
    3: "e2m1",
    5: "tf32",
    6: "e2m3",
    7: "e3m2",
    8: "e5m2",
    9: "e4m3",
    10: "e3m4",
    11: "s2f6",
    12: "e8m0",
}
_SOURCES = {
    0: "f32",
    1: "f16",
    2: "e5m2",
    3: "e4m3",
    5: "e2m1",
    6: "e2m3",
    7: "e3m2",
    9: "bf16",
    10: "s2f6",
    11: "e8m0",
}


def _flag(bit: int, name: str) -> dict[str, Field]:
    return {name: Field((bit,), {0: "", 1: name})}


_QMMA_OPERANDS = {"a": Field((78, 82, 83), _BYTES), "b": Field((79, 84, 85), _BYTES)}
_QMMA_MODIFIERS = {"k": Field((75, 76), {0: "k16", 1: "", 2: ""}), **_flag(80, "sparse")}

QMMA = Encoding("QMMA", 0x27A, 0xFFF, (89, 120, 121), _QMMA_OPERANDS, _QMMA_MODIFIERS)
SCALED_QMMA = Encoding("QMMA.SF", 0x47A, 0xFFF, (120, 121), _QMMA_OPERANDS, _flag(80, "sparse"))
OMMA = Encoding(
    "OMMA.SF",
    0x47F,
    0xFFF,
    (120, 121),
    {
        "a": Field((78,), _NIBBLES),
        "b": Field((79,), _NIBBLES),
        "scales": Field((82,), {0: "e8m0", 1: "e4m3"}),
    },
    {"vector": Field((83,), {0: "4X", 1: "2X"}), **_flag(80, "sparse")},
)
# The opcode's top three bits say where its operands come from.
F2FP = Encoding(
    "F2FP",
    0x03E,
    0x1FF,
    (89, 90, 100, 103, 120, 121),
    {"destination": Field((76, 85, 86, 87), _DESTINATIONS), "source": Field((73, 74, 82, 83), _SOURCES)},
    {**_flag(75, "relu"), **_flag(77, "satfinite"), **_flag(81, "rs")},
)
ENCODINGS = (QMMA, SCALED_QMMA, OMMA, F2FP)
