"""The specialiser gives compiled code the meaning that its source has in Python."""

import ast
import functools
import gc
import importlib
import linecache
import sys
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numba
import numpy as np
import pytest
from numba import float32, int32

from numbafp4.compat import import_cuda
from numbafp4.cpu.lanes import FLOATS, LANES, add_lane_sums, broadcast
from numbafp4.device.specialise import compiled, device, inline, registers, specialise, unrolled
from numbafp4.runtime import toolchain
from numbafp4.runtime.devices import open_queue
from numbafp4.runtime.kernel import Items, Kernel, LaunchConfig

cuda = import_cuda()
OFFSET = 100


@functools.cache
def adder(amount):
    @inline
    def add(x):
        return x + amount

    return add


@dataclass(frozen=True)
class Doubler:
    @device
    def apply(self, x):
        return 2 * x


@dataclass(frozen=True)
class Powers:
    count: int
    then: Doubler | None = None

    def weight(self, index):
        return len(str(10**index))  # Numba could not compile this

    @device
    def total(self, x):
        count, then = self.count, self.then
        powers = registers(count, np.int32)
        for i in unrolled(count):
            powers[i] = x**i
        weighted = tuple(self.weight(i) * powers[i] + j for i in unrolled(count) for j in unrolled(i, count))
        total = adder(OFFSET + count)(sum(weighted))
        if then is None or x < 0:
            return total
        return then.apply(total)

    @device
    def mixed(self, x):
        then, twice = self.then, 2 * x
        if then and x > 0:
            return then.apply(twice) + self.count.bit_length()
        return -1 if then or x > 0 else 0

    @device
    def shadowed(self, OFFSET):
        count = self.count
        count += OFFSET
        return count


def run(method, x):
    function = compiled(method)
    return numba.njit(lambda x: function(x))(x)


@pytest.mark.parametrize(
    ("record", "x", "expected"),
    [(Powers(2), 3, 112), (Powers(2, Doubler()), 3, 224), (Powers(1, Doubler()), -1, 102)],
)
def test_compiled_code_and_python_agree(record, x, expected):
    assert record.total(x) == run(record.total, x) == expected


@dataclass(frozen=True)
class Pairs:
    count: int

    @device
    def joined(self, x):
        return tuple(item for i in unrolled(self.count) for item in (x, x + i))


@pytest.mark.parametrize(("count", "expected"), [(0, ()), (3, (5, 5, 5, 6, 5, 7))])
def test_a_generator_can_join_tuples(count, expected):
    assert Pairs(count).joined(5) == run(Pairs(count).joined, 5) == expected


@pytest.mark.parametrize(
    ("then", "x", "expected"), [(Doubler(), 3, 15), (Doubler(), -3, -1), (None, 3, -1), (None, -3, 0)]
)
def test_records_and_values_mix_in_assignments_and_conditions(then, x, expected):
    assert Powers(5, then).mixed(x) == run(Powers(5, then).mixed, x) == expected


def test_records_share_the_methods_that_fold_alike():
    assert compiled(Powers(2).shadowed) is compiled(Powers(2, Doubler()).shadowed)
    assert compiled(Powers(2).shadowed) is not compiled(Powers(3).shadowed)


@dataclass(frozen=True)
class Constant:
    spelling: str

    @property
    def value(self):
        return eval(self.spelling)

    @device
    def inner(self, _):
        return self.value

    @device
    def outer(self, x):
        return self.inner(x)


def test_constants_that_are_equal_but_not_the_same_share_no_code():
    spellings = ["1", "1.0", "True", "0.0", "-0.0", "(1,)", "(1.0,)", "np.float32(0.1)", "np.float64(0.1)"]
    expected = ["1", "1.0", "True", "0.0", "-0.0", "(1,)", "(1.0,)", "0.10000000149011612", "0.1"]
    assert [repr(run(Constant(spelling).outer, 0)) for spelling in spellings] == expected


def test_a_parameter_or_a_name_that_changes_is_not_static():
    assert run(Powers(2).shadowed, 5) == 7


def test_registers_hold_unsigned_words_and_cpu_vectors():
    @inline
    def halved(x):
        words = registers(1, np.uint64)
        words[0] = x
        return words[0] >> np.uint64(1)

    @inline
    def lane_total(x):
        vectors = registers(2, FLOATS)
        for i in unrolled(2):
            vectors[i] = broadcast(np.float32(x + i))
        totals = np.zeros(2, np.float32)
        add_lane_sums(totals, 0, (vectors[0], vectors[1]))
        return totals[0] + totals[1]

    top = np.uint64(2**64 - 1)
    assert halved(top) == 2**63 - 1
    assert numba.njit(lambda x: (halved(x), lane_total(3)))(top) == (2**63 - 1, 7 * LANES)


def test_a_file_that_is_edited_after_import_does_not_change_what_is_compiled(tmp_path, monkeypatch):
    source = "from numbafp4.device.specialise import inline\n@inline\ndef answer():\n    return {}\n"
    (tmp_path / "edited.py").write_text(source.format(1))
    monkeypatch.syspath_prepend(tmp_path)
    answer = importlib.import_module("edited").answer
    del sys.modules["edited"]
    (tmp_path / "edited.py").write_text(source.format(222))
    linecache.checkcache()
    assert numba.njit(lambda: answer())() == 1


class Affine(NamedTuple):
    gain: float32
    shift: int32


class Params(NamedTuple):
    source: Annotated[Items, "dtype"]
    target: Annotated[Items, np.float32]
    affine: Annotated[Any, "affine"]


@dataclass(frozen=True)
class Spec:
    dtype: np.dtype
    powers: Powers
    affine = Affine
    launch_config = LaunchConfig(threads=4)


@cuda.jit
def weigh(spec: Spec, params: Params):
    index = cuda.threadIdx.x
    params.target[index] = spec.powers.total(params.source[index]) * params.affine.gain + params.affine.shift


KERNEL = Kernel(weigh, Spec(np.dtype(np.int16), Powers(2, Doubler())))


def test_a_kernel_takes_nested_records_that_its_spec_chooses(cuda):
    with open_queue(0) as queue:
        source, target = queue.resident(np.arange(4, dtype=np.int16)), queue.temporary((4,), np.float32)
        queue.launch(KERNEL, 1, Params(source, target, Affine(0.5, -100)))
        assert queue.download(target).tolist() == [6, 8, 10, 12]


@pytest.mark.toolchain
def test_unrolled_loops_keep_items_in_registers():
    ptx = toolchain.compile_kernel(Kernel(weigh, Spec(np.dtype(np.int32), Powers(6))), "sm_80")
    assert ".local" not in ptx


def test_a_kernel_with_source_from_elsewhere_is_not_kept_on_disk():
    assert not KERNEL.is_ours


def test_a_spec_that_cannot_key_the_cache_is_refused():
    with pytest.raises(TypeError, match="only values and frozen records"):
        _ = Kernel(weigh, Spec(np.dtype(np.int16), object())).name


def test_other_code_may_parse_python_during_a_collection():
    """A finaliser can hand over to another thread. Its parse would spoil ours, on Python 3.11.7."""

    def parse(*_):
        ast.parse("0")

    thresholds = gc.get_threshold()
    gc.callbacks.append(parse)
    gc.set_threshold(1)
    try:
        apply = specialise(Doubler.apply, Doubler())
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(parse)
    assert apply(21) == 42
