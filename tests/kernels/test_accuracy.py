"""The check that the kernels are judged by."""

from functools import partial

import pytest
import torch

from tests.support import jagged
from tests.support.accuracy import assert_accurate
from tests.support.harness import run

LENGTHS = [700, 2, 1, 321]


@pytest.fixture(scope="module")
def results():
    """Right results in bf16, the plain formula's and the exact ones, each of 4,096 rows."""
    torch.manual_seed(0)
    inputs = jagged.inputs_for(1024, 1024, "cpu", torch.bfloat16, heads=4, kv_heads=4, sink=False)
    formula = partial(jagged.plain, LENGTHS, LENGTHS, causal=True)
    plain, exact = run(formula, inputs), run(formula, {n: x.double() for n, x in inputs.items()})
    return {name: x.bfloat16() for name, x in exact.items()}, plain, exact


def test_results_that_were_rounded_once_pass(results):
    assert_accurate(*results)


@pytest.mark.parametrize("name", ["out", "q", "k", "v"])
@pytest.mark.parametrize("token", [300, 900])
def test_one_wrong_row_among_thousands_is_caught_though_the_whole_passes(results, name, token):
    right, plain, exact = results
    wrong = right[name].clone()
    wrong[token, 1] *= 0.75
    with pytest.raises(AssertionError, match=f"{name}: the error of row {4 * token + 1} of 4096"):
        assert_accurate(right | {name: wrong}, plain, exact)


def test_a_nan_is_caught(results):
    right, plain, exact = results
    wrong = right["out"].clone()
    wrong[5, 0, 0] = torch.nan
    with pytest.raises(AssertionError, match="out: the error is nan"):
        assert_accurate(right | {"out": wrong}, plain, exact)


def test_a_kernel_that_rounds_its_weights_passes_on_rows_that_cancel(interpreter):
    """The queries of short sequences have gradients near zero, and the largest rounding errors."""
    lengths = [1] * 12 + [90, 2, 2, 3]
    inputs = jagged.inputs_for(109, 109, "cpu", torch.bfloat16, heads=4, kv_heads=1, sink=False)
    jagged.check(lengths, lengths, inputs, causal=True)
