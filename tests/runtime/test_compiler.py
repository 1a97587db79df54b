"""Our short cuts through Numba's compiler change nothing for other code."""

import gc

import numba
import pytest
from numba.core.types.functions import BaseFunction

from numbafp4.compat.cuda_compiler import compile_ptx
from numbafp4.device.specialise import inline

pytestmark = pytest.mark.toolchain


def ptx_of(function, cc=(8, 0)):
    return compile_ptx(function, [numba.types.CPointer(numba.int64)], cc, (32, 1))


def test_a_function_can_compile_for_the_gpu_and_the_cpu_in_turn():
    @inline
    def offset(x):
        return x + 12345

    def kernel(items):
        items[0] = offset(items[1])

    assert "12345" in ptx_of(kernel)
    assert numba.njit(lambda x: offset(x))(1) == 12346
    assert "12345" in ptx_of(kernel, (9, 0))


def test_a_users_function_may_use_what_the_library_does_not():
    def kernel(items):
        total = 0

        def add(x):
            nonlocal total
            total += x

        add(12000)
        add(345)
        items[0] = total

    assert "12345" in ptx_of(kernel)


def test_numba_is_left_as_it_was_after_an_error():
    def kernel(items):
        items[0] = items.missing

    before = BaseFunction.get_call_type
    with pytest.raises(Exception, match="Unknown attribute 'missing'"):
        ptx_of(kernel)
    assert BaseFunction.get_call_type is before
    assert gc.isenabled()
