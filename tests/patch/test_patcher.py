"""The patcher, against what ptxas writes and what nvdisasm reads."""

import itertools
import subprocess

import numpy as np
import pytest

from numbafp4.formats import E0M3, E3M4, E4M3
from numbafp4.runtime import toolchain
from numbafp4_patch import CubinError, Rewrite, architecture_of, list_instructions, patch
from tests.kernels.assembly import encode_kernel
from tests.patch.cubins import code_of, cubin_of, decode, encode, lines_of, omma, qmma, scaled_qmma
from tests.support import BFLOAT16, disassembled

pytestmark = pytest.mark.toolchain

DOCUMENTED = ["e4m3", "e5m2", "e3m2", "e2m3", "e2m1"]
ORDINARY = """cvt.rn.f16x2.f32 d1, a0, a1; cvt.rn.bf16x2.f32 d2, a0, a1;
    { .reg .b16 h; cvt.rz.satfinite.ue8m0x2.f32 h, a0, a1; cvt.rn.bf16x2.ue8m0x2 d3, h; }"""


def flipped_bits(before, after, change):
    """Of the whole file, counted from the changed instruction's first."""
    assert len(before) == len(after)
    difference = np.frombuffer(before, np.uint8) ^ np.frombuffer(after, np.uint8)
    return (np.flatnonzero(np.unpackbits(difference, bitorder="little")) - 8 * change.position).tolist()


@pytest.mark.parametrize("multiply", [qmma, scaled_qmma])
@pytest.mark.parametrize("start", [("e4m3", "e5m2"), ("e2m1", "e2m3")], ids="-".join)
def test_every_documented_pair_is_what_ptxas_writes(multiply, start):
    for pair in set(itertools.product(DOCUMENTED, repeat=2)) - {start}:
        rewrites = [
            Rewrite(*change) for change in zip("ab", start, pair, strict=True) if change[1] != change[2]
        ]
        patched = patch(cubin_of(multiply(*start)), rewrites).cubin
        assert code_of(patched) == code_of(cubin_of(multiply(*pair))), pair


@pytest.mark.parametrize(
    ("old", "new"), [("e4m3", "e5m2"), ("e5m2", "e4m3"), ("e2m3", "e3m2"), ("e3m2", "e2m3")]
)
@pytest.mark.parametrize(("operand", "convert"), [("destination", encode), ("source", decode)])
@pytest.mark.parametrize("architecture", ["sm_120a", "sm_121a"])
def test_documented_converts_are_what_ptxas_writes(operand, convert, old, new, architecture):
    patched = patch(cubin_of(convert(old), architecture), [Rewrite(operand, old, new)]).cubin
    assert code_of(patched) == code_of(cubin_of(convert(new), architecture))


@pytest.mark.parametrize(
    ("text", "rewrites", "bits"),
    [
        (qmma("e5m2", "e5m2"), [("a", "e5m2", "e3m4")], [78, 82]),
        (qmma("e4m3", "e2m3"), [("b", "e2m3", "e3m4")], [84, 85]),
        (scaled_qmma("e4m3", "e4m3"), [("a", "e4m3", "e3m4"), ("b", "e4m3", "e3m4")], [82, 84]),
        (omma(), [("a", "e2m1", "e0m3")], [78]),
        (omma(), [("b", "e2m1", "e0m3"), ("scales", "e4m3", "e8m0")], [79, 82]),
        (encode("e5m2") + ORDINARY, [("destination", "e5m2", "e3m4")], [85]),
        (encode("e2m1") + ORDINARY, [("destination", "e2m1", "e0m3")], [76]),
    ],
    ids=["qmma-a", "qmma-b", "scaled-qmma", "omma-a", "omma-b", "e3m4-convert", "e0m3-convert"],
)
def test_hidden_formats_change_only_their_bits_and_disassemble_as_blank(text, rewrites, bits, tmp_path):
    original = cubin_of(text)
    patched, [change] = patch(original, [Rewrite(*rewrite) for rewrite in rewrites])
    assert flipped_bits(original, patched, change) == bits
    assert [change.after] == list_instructions(patched)
    assert all(change.after.formats[operand] == new for operand, _, new in rewrites)
    before, after = (disassembled(cubin, tmp_path) for cubin in (original, patched))
    assert "INVALID" not in after
    assert lines_of(before).keys() - lines_of(after).keys() == {change.before.offset}


def test_nvdisasm_does_object_to_an_illegal_format(tmp_path):
    """So its silence about the hidden ones means something."""
    cubin, [change] = patch(cubin_of(qmma("e4m3", "e4m3")), [Rewrite("a", "e4m3", "e3m4")])
    illegal = bytearray(cubin)
    illegal[change.position + 83 // 8] |= 1 << 83 % 8
    try:
        assert "INVALID" in disassembled(illegal, tmp_path)
    except subprocess.CalledProcessError as error:
        assert error.stderr


def test_scales_of_omma_as_nvdisasm_reads_them(tmp_path):
    patched = patch(cubin_of(omma()), [Rewrite("scales", "e4m3", "e8m0")]).cubin
    assert "OMMA.SF.16864.F32.E2M1.E2M1.E8.4X" in disassembled(patched, tmp_path)


def test_the_list_is_nvdisasm_s(tmp_path):
    cubin = cubin_of(
        ORDINARY + encode("e3m2") + qmma("e2m1", "e5m2") + scaled_qmma("e2m3", "e3m2") + omma("2X", "ue8m0")
    )
    listed, lines = list_instructions(cubin), lines_of(disassembled(cubin, tmp_path))
    assert list(map(str, listed)) == [
        "F2FP destination=e3m2 source=f32 satfinite",
        "QMMA a=e2m1 b=e5m2",
        "QMMA.SF a=e2m3 b=e3m2",
        "OMMA.SF a=e2m1 b=e2m1 scales=e8m0 2X",
    ]
    for instruction in listed:
        assert lines[instruction.offset].startswith(instruction.opcode)
        assert ".".join(list(instruction.formats.values())[:2]).upper() in lines[instruction.offset]


@pytest.mark.parametrize("architecture", ["sm_89", "sm_90a", "sm_100a", "sm_103a", "sm_120a", "sm_121a"])
def test_listing_a_real_kernel(architecture, tmp_path):
    kernel = encode_kernel(BFLOAT16, E4M3, "nearest", architecture)
    cubin = toolchain.build(kernel, architecture)
    expected = [at for at, text in lines_of(disassembled(cubin, tmp_path)).items() if "E4M3" in text]
    assert [instruction.offset for instruction in list_instructions(cubin)] == expected != []
    assert architecture_of(cubin) == architecture


def test_chosen_kernels_and_opcodes():
    both = qmma("e5m2", "e5m2") + scaled_qmma("e5m2", "e5m2")
    cubin = cubin_of(both, second=both, third=both)
    patched, changes = patch(cubin, [Rewrite("b", "e5m2", "e4m3", opcode="QMMA.SF")], kernels=["second"])
    expected = cubin_of(both, second=qmma("e5m2", "e5m2") + scaled_qmma("e5m2", "e4m3"), third=both)
    assert [change.before.kernel for change in changes] == ["second"]
    assert all(
        code_of(patched, name) == code_of(expected, name) for name in (toolchain.ENTRY, "second", "third")
    )


def test_two_rewrites_swap_formats():
    cubin = cubin_of(qmma("e4m3", "e2m1") + qmma("e5m2", "e2m1"))
    patched = patch(cubin, [Rewrite("a", "e4m3", "e5m2"), Rewrite("a", "e5m2", "e4m3")]).cubin
    assert code_of(patched) == code_of(cubin_of(qmma("e5m2", "e2m1") + qmma("e4m3", "e2m1")))


def test_a_marked_convert_changes_alone_and_loses_its_mark():
    cubin = cubin_of(encode("e5m2") + encode("e5m2", "d1", ".relu"))
    patched = patch(cubin, [Rewrite("destination", "e5m2", "e4m3", marked=True)]).cubin
    assert code_of(patched) == code_of(cubin_of(encode("e5m2") + encode("e4m3", "d1")))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("destination", "e4m3", "e2m1"), {}, "change of width"),
        (("destination", "e2m3", "e3m4"), {}, "change of width"),
        (("a", "e4m3", "e0m3"), {}, "change of width"),
        (("a", "e2m1", "e3m4"), {"opcode": "OMMA.SF"}, "change of width"),
        (("source", "e5m2", "e3m4"), {}, "in software"),
        (("destination", "bf16", "e4m3"), {}, "must be one of .*not 'bf16'"),
        (("c", "e5m2", "e3m4"), {}, "operand must be"),
        (("a", "e5m2", "e3m4"), {"opcode": "HMMA"}, "opcode must be"),
        (("a", "e5m2", "e3m4"), {"marked": True}, "cannot be marked"),
        (("a", "e5m2", "e5m2"), {}, "changes nothing"),
    ],
)
def test_impossible_rewrites(arguments, options, message):
    with pytest.raises(CubinError, match=message):
        Rewrite(*arguments, **options)


def test_patches_that_are_refused():
    hidden, fp8 = Rewrite("a", "e5m2", "e3m4"), cubin_of(qmma("e5m2", "e4m3"), second=encode("e4m3"))
    short = "mma.sync.aligned.m16n8k16.row.col.f32.e5m2.e4m3.f32 {d0,d1,d2,d3}, {a0,a1}, {b0}, {d0,d1,d2,d3};"
    hidden_convert, anywhere = Rewrite("destination", "e5m2", "e3m4"), {"any_architecture": True}
    for cubin, rewrites, options, message in [
        (cubin_of(omma("2X", "ue8m0")), [Rewrite("b", "e2m1", "e0m3")], {}, "faults with 2X"),
        (cubin_of(omma("2X", "ue8m0")), [Rewrite("scales", "e8m0", "e4m3")], {}, "need 4X"),
        (cubin_of(short), [hidden], {}, "has a shape"),
        (fp8, [hidden, Rewrite("b", "e5m2", "e3m4")], {}, "no instruction matches the rewrite of b"),
        (fp8, [hidden, Rewrite("a", "e5m2", "e4m3")], {}, "two rewrites"),
        (fp8, [], {}, "no rewrite"),
        (fp8, [hidden], {"kernels": ["other"]}, "no kernel 'other'"),
        (fp8, [hidden], {"kernels": ["second", toolchain.ENTRY]}, "kernel 'second'"),
        *[
            (cubin_of(encode("e5m2"), name), [hidden_convert], options, message)
            for name in ("sm_89", "sm_90a", "sm_100a", "sm_120")
            for options, message in (({}, f"is for {name},"), (anywhere, "only converts between"))
        ],
    ]:
        with pytest.raises(CubinError, match=message):
            patch(cubin, rewrites, **options)
    with pytest.raises(CubinError, match="is for sm_80"):
        list_instructions(cubin_of("", "sm_80"))


@pytest.mark.parametrize("element", [E3M4, E0M3])
def test_the_runtime_patches_before_it_caches(element, monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBAFP4_CACHE_DIR", str(tmp_path))
    kernel = encode_kernel(BFLOAT16, element, "nearest", "sm_120a")
    built = toolchain.build(kernel, "sm_120a")
    monkeypatch.delattr(toolchain, "compile_kernel")
    assert toolchain.build(kernel, "sm_120a") == built
    assert {str(found.formats["destination"]) for found in list_instructions(built)} == {element.name}
    assert not any("relu" in found.modifiers for found in list_instructions(built))
