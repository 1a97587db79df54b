"""Every kind of element's arithmetic, run as plain NumPy, against gfloat, ml_dtypes and the reference."""

import itertools

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.arithmetic.elements import decoder, encoder, rounder
from tests.ops.test_elements import GFLOAT_MODES, all_codes, around_every_boundary
from tests.support import assert_same


def every_kind(bits):
    for signed, mantissa_bits in itertools.product((True, False), range(bits + 1)):
        top = (1 << bits - signed) - 1
        kinds = [{}, {"bias": -3}, {"max_code": top - 1}, {"max_code": top - 2, "has_infinity": True}]
        kinds += [{"unsigned_zero": True}, {"twos_complement": True}]
        for kind in [*kinds, {"unsigned_zero": True, "max_code": top - 1, "has_infinity": True}]:
            try:
                yield nf.ElementFormat("own", bits, mantissa_bits, signed=signed, **kind)
            except ValueError:
                continue


def in_gfloat(element):
    return gfloat.FormatInfo(
        element.name,
        element.bits,
        element.mantissa_bits + 1 if not element.twos_complement else element.bits,
        bias=element.bias,
        is_signed=element.signed,
        domain=gfloat.Domain.Extended if element.has_infinity else gfloat.Domain.Finite,
        has_nz=element.is_symmetric,
        num_high_nans=element.top_code - element.max_code - element.has_infinity,
        has_subnormals=not element.is_exponent,
        is_twos_complement=element.twos_complement,
    )


@pytest.mark.parametrize("bits", range(2, 9))
def test_every_code_and_every_tie(rng, bits):
    elements = list(every_kind(bits))
    assert len(elements) > 4 * bits
    for element in elements:
        codes, x = all_codes(element), around_every_boundary(element, np.float32)
        values, oracle = decoder(element)(codes), in_gfloat(element)
        assert_same(values, reference.decode(codes, element))
        if element.exponent_bits or element.max_code == element.top_code:  # gfloat has no subnormal NaN
            np.testing.assert_array_equal(values, gfloat.decode_ndarray(oracle, codes.astype(int)))
        for rounding, (mode, width) in list(GFLOAT_MODES.items())[: 1 if element.is_exponent else 4]:
            draws = rng.integers(0, 1 << width, x.shape)
            for saturate in (False, True)[width > 0 :]:
                found = encoder(element, rounding, saturate)(x, draws)
                options = {"rounding": rounding, "saturate": saturate, "random_bits": draws}
                np.testing.assert_array_equal(found, reference.encode(x, element, **options), str(element))
            inside = (x >= np.nanmin(values[np.isfinite(values)])) & (x <= element.max)
            if not element.is_exponent:  # Their ties go up, as hardware's do.
                wide = x[inside].astype(np.float64)
                expected = gfloat.round_ndarray(oracle, wide, mode, True, draws[inside], width)
                np.testing.assert_array_equal(values[found[inside]], expected, str(element))
        if element.signed:
            x = x[np.abs(x) < 1.5 * element.max]
            distances = np.abs(x - values[reference.encode(x, element)])
            np.testing.assert_array_equal(np.abs(np.abs(x) - rounder(element)(x)), distances)


@pytest.mark.parametrize("name", ["e4m3fnuz", "e4m3b11fnuz", "e5m2fnuz", "e4m3", "e3m4"])
def test_the_other_types_of_ml_dtypes(fast_device, name):
    dtype = getattr(ml_dtypes, f"float8_{name}")
    narrow, x = all_codes(dtype).view(dtype), around_every_boundary(nf.get_format(dtype).name, np.float32)
    assert_same(nf.decode(narrow, device=fast_device), narrow.astype(np.float32))
    codes = nf.encode(x, dtype, saturate=False, device=fast_device)
    with np.errstate(all="ignore"):
        assert_same(codes.view(dtype).astype(np.float32), x.astype(dtype).astype(np.float32))


def test_mxint8_is_the_specifications(rng):
    x, oracle = rng.standard_normal((50, 32), np.float32), gfloat.formats.format_info_mxint8
    x[0, 0], x[0, 1:] = -1.999, 1
    expected = [gfloat.quantize_block(oracle, row.astype(np.float64), gfloat.compute_scale_amax) for row in x]
    np.testing.assert_array_equal(nf.fake_quantize(x, "mxint8"), expected)
