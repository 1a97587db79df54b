"""Files that are not whole cubins get a CubinError, and nothing worse."""

import io
import struct
import sys
import tracemalloc
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from numbafp4_patch import CubinError, Rewrite, list_instructions, patch
from tests.patch.cubins import cubin_of, encode, qmma

pytestmark = pytest.mark.toolchain

REWRITE = Rewrite("a", "e5m2", "e3m4")


@pytest.fixture(scope="module")
def cubin():
    return cubin_of(qmma("e5m2", "e4m3") + encode("e2m1"), second=qmma("e5m2", "e5m2"))


def with_field(cubin, section, offset, value):
    """`offset` is that of a 64-bit field in the section's header."""
    file, result = ELFFile(io.BytesIO(cubin)), bytearray(cubin)
    struct.pack_into("<Q", result, file["e_shoff"] + 64 * file.get_section_index(section) + offset, value)
    return bytes(result)


def test_files_of_other_kinds(cubin):
    host = cubin[:18] + b"\x3e\x00" + cubin[20:]
    for data, message in [
        (b"", "not a cubin"),
        (Path(__file__).read_bytes(), "not a cubin"),
        (Path(sys.executable).read_bytes(), "not a (64-bit )?cubin"),
        (host, "not a 64-bit cubin"),
        (b"\x50\xed\x55\xba" + cubin, "fatbin"),
        (cubin[:8] + b"\x63" + cubin[9:], "ABI version 99"),
    ]:
        with pytest.raises(CubinError, match=message):
            list_instructions(data)
    with pytest.raises(TypeError, match="must be bytes"):
        list_instructions("kernel.cubin")


def test_every_truncation(cubin):
    for length in [*range(4, 70), *range(70, len(cubin), 61), len(cubin) - 1]:
        with pytest.raises(CubinError, match="truncated"):
            list_instructions(cubin[:length])


def test_sections_in_impossible_places(cubin):
    offset, size = 24, 32
    first = ELFFile(io.BytesIO(cubin)).get_section_by_name(".text.numbafp4_kernel")["sh_offset"]
    for section, field, value, message in [
        (".text.second", offset, len(cubin), "truncated or corrupt"),
        (".text.second", size, 2**64 - 16, "truncated or corrupt"),
        (".symtab", offset, 2**63, "truncated or corrupt"),
        (".text.second", size, 24, "not a kernel's code"),
        (".text.second", offset, first + 16, "overlaps"),
        (".text.second", offset, 0, "overlaps"),
        (".shstrtab", size, 5, "names"),
    ]:
        with pytest.raises(CubinError, match=message):
            patch(with_field(cubin, section, field, value), [REWRITE])


def test_seeded_mutations(cubin, rng):
    table, outcomes = ELFFile(io.BytesIO(cubin))["e_shoff"], set()
    tracemalloc.start()
    for turn in range(600):
        mutant = bytearray(cubin)
        for _ in range(rng.integers(1, 4)):
            low, high = [(0, 64), (table, len(cubin)), (0, len(cubin))][turn % 3]
            at, width = int(rng.integers(low, high)), int(rng.choice([1, 2, 8]))
            mutant[at : at + width] = [rng.bytes(width), b"\xff" * width, bytes(width)][rng.integers(3)]
        try:
            patched, changes = patch(bytes(mutant), [REWRITE])
        except CubinError:
            outcomes.add("refused")
            continue
        outcomes.add("patched")
        for change in changes:
            mutant[change.position + 9 : change.position + 11] = patched[
                change.position + 9 : change.position + 11
            ]
        assert mutant == patched
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert outcomes == {"refused", "patched"}
    assert peak < 10 << 20
