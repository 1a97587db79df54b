"""`compare`."""

import math

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference


def test_figures_worked_by_hand(device):
    """The scale is 1: 7 clips to 6, 0.1 is flushed, and the rest are exact."""
    x = np.array([7, 0.1, *[1] * 29, 0])
    (row,) = nf.compare(x, ["mxfp4"], device=device)
    assert row == ("mxfp4", 4.25, pytest.approx(10 * math.log10(78.01 / 1.01)), 1, 1 / 32, 1 / 32)
    assert nf.compare(x, "e2m1", device=device)[0][1:] == (4, *row[2:])


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("nvfp4", {"recipe": "four-over-six"}),
        ("fp8", {"block": "row", "axis": 0}),
        ("mxfp6_e2m3", {"hadamard": True}),
    ],
)
def test_errors_are_those_of_the_reference(rng, format, options):
    x = rng.standard_normal((40, 64), np.float32)
    q = reference.quantize(x, format, **options)
    error = reference.dequantize(q) - x.astype(np.float64)
    stored = sum(part.nbytes for part in (q.data, q.scales, q.global_scale) if part is not None)
    for spelling in ([(format, options)], (format, options), [{"format": format, **options}]):
        (row,) = nf.compare(x, spelling)
        assert row.sqnr == pytest.approx(
            10 * np.log10(np.mean(x.astype(np.float64) ** 2) / np.mean(error**2))
        )
        assert (row.bits, row.max_error) == (8 * stored / x.size, np.abs(error).max())
        assert row.flushed == np.mean(q.codes() % (1 << nf.get_format(format).element.bits - 1) == 0)


def test_recipes_that_do_not_clip(rng):
    x = rng.standard_normal((64, 256))
    floor, *others = nf.compare(x, ["mxfp4", ("mxfp4", {"recipe": "rceil"}), ("fp8", {"block": 16})])
    assert 0.01 < floor.clipped < 0.05
    assert [row.clipped for row in others] == [0, 0]


def test_exact_values_have_no_noise():
    assert [row.sqnr for x in (np.ones(32), np.zeros(32)) for row in nf.compare(x, "mxfp4")] == [math.inf] * 2


def test_text_and_html():
    report = nf.compare([7.0, 1.0], ["mxfp4", ("nvfp4", {"recipe": "te"})])
    heading, first, second = str(report).splitlines()
    assert heading.split()[:2] == ["format", "bits/value"]
    assert first.split() == ["mxfp4", "8.00", "16.99", "1", "50.00%", "0.00%"]
    assert second.startswith("nvfp4 recipe=te")
    assert "<td>16.99</td>" in report._repr_html_()
    assert "<td>&lt;b&gt;</td>" in type(report)([report[0]._replace(format="<b>")])._repr_html_()
