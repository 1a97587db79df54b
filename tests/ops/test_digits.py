"""The public digits and their bounds, against published figures and Python's integers."""

import math

import numpy as np
import pytest

import numbafp4 as nf
from tests.support import MODULI, worst_entry

METHODS = ["base256", "base128", "crt", "base13"]


@pytest.mark.parametrize(
    ("method", "products"),
    [
        ("base256", [1, 4, 4, 16, 64, 64]),
        ("crt", [3, 4, 6, 10, 18, 18]),
        ("base13", [1, 9, 25, 81, 289, 324]),
    ],
)
def test_the_number_of_products(method, products):
    assert [nf.DigitScheme(p, method, k=4096).products for p in MODULI[:6]] == products


def test_the_bounds():
    assert nf.DigitScheme(251, "base256").max_k(np.int32) == 33025
    assert nf.DigitScheme(65521, "base256").max_k("int32") == 33025 // 2
    assert nf.DigitScheme(2**64 - 1, "crt").max_k(np.int32) == 131071
    assert nf.DigitScheme(13, "base13").max_k(np.float32) == 262143


def test_the_first_magnitudes_that_need_another_digit_of_13():
    for digits, first in enumerate([5, 57, 733, 9521, 123765], 1):
        assert [nf.DigitScheme(p, "base13").digits for p in (2 * first - 1, 2 * first + 1)] == [
            digits,
            digits + 1,
        ]
    assert nf.DigitScheme(13, "base13").split(range(13)).tolist() == [
        [0, 1, 2, 3, 4, -8, 6, -6, 8, -4, -3, -2, -1]
    ]


@pytest.mark.parametrize("method", METHODS)
def test_digits_stand_for_their_value(rng, method):
    for p in MODULI:
        scheme = nf.DigitScheme(p, method)
        values = [0, p - 1, p // 2, (p - 1) // 2, p // 2 + 1, *rng.integers(0, p, 20, np.uint64).tolist()]
        digits = scheme.split(np.uint64(values))
        assert np.abs(digits.astype(int)).max() <= scheme.largest
        assert scheme.join(digits).tolist() == [value % p for value in values]
        for value, own in zip(values, digits.T.tolist(), strict=True):
            if method == "crt":
                nearest = (value + p // 2) % p - p // 2
                assert all((nearest - digit) % m == 0 for digit, m in zip(own, scheme.moduli, strict=True))
                assert math.prod(scheme.moduli) > 2 * 131071 * (p // 2) ** 2
            else:
                assert (sum(digit * scheme.base**i for i, digit in enumerate(own)) - value) % p == 0


@pytest.mark.parametrize(
    ("method", "p", "accumulator"), [("base256", 253, np.int32), ("base13", 13, np.float32)]
)
def test_a_sum_past_its_bound_is_wrong_until_it_is_chunked(method, p, accumulator):
    scheme = nf.DigitScheme(p, method)
    bound, value = scheme.max_k(accumulator), worst_entry(scheme)
    x = np.array([value] * (bound + 1000) + [1])
    digits, expected = scheme.split(x)[0].astype(accumulator), ((len(x) - 1) * value**2 + 1) % p
    assert scheme.join([digits @ digits]) != expected
    assert sum(scheme.join([part @ part]) for part in np.split(digits, [bound])) % p == expected
    assert nf.modmatmul(x, x, p, method=method, device="cpu") == expected


def test_a_float64_sum_past_its_bound_is_wrong():
    """With the CPU's own digits, of 22 bits."""
    p = 2**22 - 1
    x = np.full((5, 2**53 // (p // 2) ** 2 + 1), p // 2)
    expected = x.shape[1] * (p // 2) ** 2 % p
    assert int(x[0].astype(float) @ x[0].astype(float)) % p != expected
    assert (nf.modmatmul(x, x.T, p, device="cpu") == expected).all()


def test_bad_input():
    scheme = nf.DigitScheme(257, "crt")
    for call, error, message in [
        (lambda: nf.DigitScheme(13, "simt"), ValueError, "method must be"),
        (lambda: nf.DigitScheme(1, "crt"), ValueError, "modulus must be"),
        (lambda: nf.DigitScheme(13, "crt", k=-1), ValueError, "k must not"),
        (lambda: scheme.max_k(np.float16), TypeError, "accumulator must be"),
        (lambda: scheme.split([1.5]), TypeError, "must hold integers"),
        (lambda: scheme.join([1]), ValueError, "first axis"),
        (lambda: scheme.join([0.5] * scheme.digits), ValueError, "whole numbers"),
        (lambda: scheme.join([2**50] * scheme.digits), ValueError, "whole numbers"),
    ]:
        with pytest.raises(error, match=message):
            call()
