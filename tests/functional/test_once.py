"""Checks are skipped only for arguments whose metadata has passed them."""

from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

import c128_inductor as c128
from c128_inductor._functional import attention, once
from tests.support.harness import assert_same_bits, offsets_of

ROWS = 12


@pytest.fixture(autouse=True)
def passed(monkeypatch):
    monkeypatch.setattr(once, "_passed", {})
    return once._passed


def batch(rows=ROWS):
    return c128.Batch(offsets_of([5, rows - 5], "cpu"), rows)


def random(*shape):
    return torch.randn(ROWS, *shape)


def calls():
    """Each function that checks once, with good arguments."""
    heads = {"q": random(2, 4), "sink": torch.randn(2), "scale": 1.0, "offsets": batch()}
    return {
        c128.jagged_attention: heads | {"k": random(1, 4), "v": random(1, 4), "causal": True},
        c128.compressed_attention: heads
        | {"kv": random(4), "entries": torch.randn(5, 4), "ratio": 4, "window": 1}
        | {"indices": torch.zeros(ROWS, 1, dtype=torch.int32), "q_norm_eps": 0.0},
        c128.compress: {"kv": random(4), "score": random(4), "ape": torch.randn(4, 4)}
        | {"offsets": batch(), "out_dtype": torch.float32},
        c128.apply_rope: {"x": random(4), "cos": random(2), "sin": random(2)},
    }


def spoiled(value):
    """Bad values that differ from this one in one respect each."""
    if isinstance(value, torch.Tensor):
        nested = torch.nested.as_nested_tensor(value[None])
        return [value[None], value.to(torch.int8), value.to("meta"), nested]
    if isinstance(value, c128.Batch):
        return [batch(ROWS + 1), c128.Batch(value.offsets.to("meta"), ROWS)]
    if isinstance(value, bool):
        return [int(value)]
    if isinstance(value, int):
        return [float(value), True, 0]
    return [bool(value), torch.nan] if isinstance(value, float) else [torch.int32]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("function", calls(), ids=lambda function: function.__name__)
def test_a_bad_argument_is_refused_in_the_same_words_after_a_good_call(function, passed):
    good = calls()[function]
    for name, value in good.items():
        for bad in spoiled(value):
            passed.clear()
            with pytest.raises((TypeError, ValueError)) as first:
                function(**good | {name: bad})
            expected = function(**good)
            assert passed
            with pytest.raises(first.type) as again:
                function(**good | {name: bad})
            assert str(again.value) == str(first.value)
            assert_same_bits(function(**good), expected)


def test_other_tensors_of_the_same_metadata_are_not_checked_again_and_give_their_own_result(passed):
    function, other = c128.compressed_attention, calls()[c128.compressed_attention]
    other["offsets"] = c128.Batch(offsets_of([1, 2, 9], "cpu"), ROWS)
    expected = function(**other)
    passed.clear()
    function(**calls()[function])
    with mock.patch.object(attention, "check_tensor", side_effect=AssertionError):
        assert_same_bits(function(**other), expected)


def test_what_metadata_does_not_show_is_checked_every_time():
    good = calls()[c128.compressed_attention]
    c128.compressed_attention(**good)
    entries = c128.compress(random(4), random(4), torch.randn(4, 4), offsets=batch())
    c128.compressed_attention(**good | {"entries": entries.clone(), "ratio": 5})
    with pytest.raises(ValueError, match="ratio must be 4"):
        c128.compressed_attention(**good | {"entries": entries, "ratio": 5})


def test_dtypes_that_pass_under_autocast_are_refused_outside_it():
    mixed = calls()[c128.jagged_attention] | {"v": random(1, 4).bfloat16()}
    with torch.autocast("cpu"):
        c128.jagged_attention(**mixed)
    with pytest.raises(TypeError, match="v must have dtype"):
        c128.jagged_attention(**mixed)


@pytest.mark.parametrize("as_batch", [False, True])
def test_the_keys_offsets_are_those_of_each_call(as_batch):
    good = calls()[c128.jagged_attention]
    for lengths in [3, 9], [8, 4]:
        keys = offsets_of(lengths, "cpu")
        expected = c128.jagged_attention(
            **good | {"offsets": offsets_of([5, 7], "cpu")}, kv_offsets=keys
        )
        keys = c128.Batch(keys, ROWS) if as_batch else keys
        assert_same_bits(c128.jagged_attention(**good, kv_offsets=keys), expected)


def test_a_traced_call_leaves_nothing_behind_and_an_eager_one_causes_no_recompile(passed):
    good = calls()[c128.compress]
    compiled = torch.compile(c128.compress, fullgraph=True, backend="eager")
    compiled(**good)
    with FakeTensorMode(allow_non_fake_inputs=True):
        c128.compress(**good)
    assert not passed
    expected = c128.compress(**good)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_bits(compiled(**good), expected)


def test_only_so_many_signatures_are_kept(passed, monkeypatch):
    monkeypatch.setattr(once, "_MOST_SIGNATURES", 3)
    for rows in range(10):
        c128.apply_rope(torch.ones(rows, 2), torch.ones(rows, 1), torch.ones(rows, 1))
        assert 0 < len(passed) <= 3
