"""Finding a cubin's architecture and code. No size or offset is trusted until it has been checked.

Only the headers are parsed: `ELFFile` would follow links between sections, which a corrupt file can loop.
"""

import functools
import itertools
from typing import Any, NamedTuple

from elftools.construct import ConstructError
from elftools.elf.constants import SH_FLAGS, SHN_INDICES
from elftools.elf.structs import ELFStructs

INSTRUCTION_BYTES = 16

_ELF, _LITTLE_64 = b"\x7fELF", b"\x02\x01"
_FATBIN = b"\x50\xed\x55\xba"
_CODE_PREFIX = b".text."
# By ABI version: where `e_flags` holds the SM number, and its bit for an `a` target before CUDA 13.
_FLAGS = {7: (0, 0x800), 8: (8, 0x8)}
# CUDA 13 starts `.nv.compat` with this instead.
_IS_SPECIFIC = b"\x02\x09\x01"
_HOLD_BYTES = ("SHT_PROGBITS", "SHT_SYMTAB", "SHT_STRTAB", "SHT_REL", "SHT_RELA", "SHT_NOTE")


class CubinError(ValueError):
    """The bytes are not a whole cubin, or the patch cannot be made to it."""


class Code(NamedTuple):
    kernel: str
    start: int
    end: int


class Cubin(NamedTuple):
    architecture: str
    code: list[Code]


def architecture_of(cubin: bytes) -> str:
    """Such as `"sm_120a"`. A family target, such as sm_120f, is not marked and reads as `"sm_120"`."""
    return read(cubin).architecture


def read(data: bytes) -> Cubin:
    if not isinstance(data, bytes | bytearray):
        raise TypeError(f"cubin must be bytes, not {type(data).__name__}")
    header = _header(data)
    sections = _sections(data, header)
    index = sections[0].sh_link if header.e_shstrndx == SHN_INDICES.SHN_XINDEX else header.e_shstrndx
    if index >= len(sections) or sections[index].sh_type != "SHT_STRTAB":
        raise CubinError("the cubin is corrupt: it has no table of section names")
    named = list(zip(_names(data, sections, sections[index]), sections, strict=True))
    shift, specific_bit = _FLAGS[header.e_ident.EI_ABIVERSION]
    is_specific = header.e_flags & specific_bit or any(
        name == b".nv.compat" and data.startswith(_IS_SPECIFIC, section.sh_offset) for name, section in named
    )
    code = [
        _code(name, section)
        for name, section in named
        if section.sh_flags & SH_FLAGS.SHF_EXECINSTR and section.sh_type == "SHT_PROGBITS"
    ]
    _check_apart(code, header, len(sections))
    return Cubin(f"sm_{header.e_flags >> shift & 0xFF}{'a' if is_specific else ''}", code)


@functools.cache
def _structs() -> Any:
    structs = ELFStructs(little_endian=True, elfclass=64)
    structs.create_basic_structs()
    structs.create_advanced_structs()
    return structs


def _check_inside(data: bytes, start: int, size: int, what: str) -> None:
    if start + size > len(data):
        raise CubinError(
            f"the cubin is truncated or corrupt: {what} ends at byte {start + size} of {len(data)}"
        )


def _parse(data: bytes, struct: Any, start: int, what: str) -> Any:
    _check_inside(data, start, struct.sizeof(), what)
    try:
        return struct.parse(bytes(data[start : start + struct.sizeof()]))
    except ConstructError as error:
        raise CubinError(f"the cubin is corrupt: {what} cannot be read") from error


def _header(data: bytes) -> Any:
    if data.startswith(_FATBIN):
        raise CubinError("this is a fatbin, not a cubin: `cuobjdump -xelf all` extracts its cubins")
    if not data.startswith(_ELF):
        raise CubinError("this is not a cubin: it does not start as an ELF file does")
    header = _parse(data, _structs().Elf_Ehdr, 0, "its header")
    if not data.startswith(_LITTLE_64, len(_ELF)) or header.e_machine != "EM_CUDA":
        raise CubinError(
            "this ELF file is not a 64-bit cubin: `cuobjdump -xelf all` extracts any that it holds"
        )
    if (version := header.e_ident.EI_ABIVERSION) not in _FLAGS:
        raise CubinError(f"the cubin has ABI version {version}, but only {sorted(_FLAGS)} are known")
    if header.e_phnum:
        _check_inside(data, header.e_phoff, header.e_phnum * header.e_phentsize, "its table of segments")
    return header


def _sections(data: bytes, header: Any) -> list[Any]:
    struct, start, what = _structs().Elf_Shdr, header.e_shoff, "its table of sections"
    # A count that outgrows the header's field is kept in the first section.
    count = header.e_shnum or _parse(data, struct, start, what).sh_size
    if not start or not count or header.e_shentsize != struct.sizeof():
        raise CubinError(f"the cubin is corrupt: {what} cannot be read")
    _check_inside(data, start, count * struct.sizeof(), what)
    sections = [_parse(data, struct, start + i * struct.sizeof(), what) for i in range(count)]
    for index, section in enumerate(sections):
        # Some of NVIDIA's own types have a size, but no bytes in the file.
        size = section.sh_size if section.sh_type in _HOLD_BYTES else 0
        _check_inside(data, section.sh_offset, size, f"section {index}")
    return sections


def _names(data: bytes, sections: list[Any], table: Any) -> list[bytes]:
    """Names may share bytes, so their total is limited too."""
    names, allowance = [], 16 * len(data)
    for section in sections:
        start = table.sh_offset + section.sh_name
        end = data.find(b"\0", start, table.sh_offset + table.sh_size)
        allowance -= end - start
        if end < 0 or allowance < 0:
            raise CubinError("the cubin is corrupt: its section names cannot be read")
        names.append(bytes(data[start:end]))
    return names


def _code(name: bytes, section: Any) -> Code:
    if not name.startswith(_CODE_PREFIX) or section.sh_size % INSTRUCTION_BYTES:
        raise CubinError(
            f"the cubin is corrupt, or older than sm_70: section {name[:80]!r} is not a kernel's code"
        )
    kernel = name.removeprefix(_CODE_PREFIX).decode(errors="backslashreplace")
    return Code(kernel, section.sh_offset, section.sh_offset + section.sh_size)


def _check_apart(code: list[Code], header: Any, sections: int) -> None:
    headers = [
        (0, _structs().Elf_Ehdr.sizeof()),
        (header.e_shoff, header.e_shoff + sections * header.e_shentsize),
    ]
    spans = sorted([*headers, *((start, end) for _, start, end in code)])
    if any(first[1] > second[0] for first, second in itertools.pairwise(spans)):
        raise CubinError("the cubin is corrupt: its code overlaps other code, or its headers")
