"""What a mod may compute, each function against PyTorch's own, and what it may not."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import and_masks, or_masks

import c128_inductor as c128
from c128_inductor.kernels.attention.mods.program import loads
from tests.support import mods
from tests.support.functions import OF_INDICES, OF_SCORES
from tests.support.harness import offsets_of
from tests.support.jagged import inputs_for

Q, OFFSETS = torch.zeros(6, 2, 4), torch.tensor([0, 2, 6])
TABLE = torch.zeros(2, 3)


def check(variant, **captured):
    inputs = inputs_for(14, 14, "cpu", torch.float64, heads=2, kv_heads=1, channels=4, sink=False)
    mods.check([9, 5], [9, 5], inputs | {k: x.double() for k, x in captured.items()}, variant)


@pytest.mark.parametrize("name", OF_SCORES)
def test_a_function_of_the_score_and_its_derivatives_are_pytorchs(name):
    def variant(table):
        return {"score_mod": lambda s, b, h, i, j: OF_SCORES[name](s, table[h, j])}

    check(variant, table=torch.randn(2, 9))


@pytest.mark.parametrize("name", OF_INDICES)
def test_a_function_of_the_indices_is_pytorchs(name):
    def score_mod(score, b, h, q_idx, kv_idx):
        return score + OF_INDICES[name](3 * q_idx - 11, 2 * kv_idx - 7).double() / 8

    check(lambda: {"score_mod": score_mod})


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_mod_may_index_in_any_way_and_use_short_rows(compiled):
    q, offsets = torch.randn(9, 2, 4), offsets_of([9], "cpu")
    x, picks = torch.randn(2, 9, 3), torch.randint(9, [9, 2])

    def score_mod(score, b, h, q_idx, kv_idx):
        first, _, last = x[h][kv_idx]
        score = score + x[h, -1 - q_idx, 1] * last + x[..., kv_idx, :][h, 0] * first
        return score + torch.dot(x[h, q_idx], x[0, kv_idx]) + F.embedding(q_idx, x[1]).sum()

    def listed(b, h, q_idx, kv_idx):
        return (picks[q_idx] == kv_idx.unsqueeze(-1)).any(dim=-1)

    mask_mod = or_masks(listed, and_masks(lambda b, h, q_idx, kv_idx: q_idx == kv_idx))
    attend = c128.jagged_attention
    attend = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    out = attend(q, q, q, offsets=offsets, score_mod=score_mod, mask_mod=mask_mod)

    bias = x.flip(1)[..., 1:2] * x[:, None, :, 2] + x[:, None, :, 0] ** 2 + x @ x[0].T
    seen = torch.eye(9, dtype=torch.bool).scatter(1, picks, True)
    bias = (bias + x[1].sum(1, keepdim=True)).where(seen, -math.inf)
    expected = F.scaled_dot_product_attention(*[q.transpose(0, 1)] * 3, bias).transpose(0, 1)
    torch.testing.assert_close(out, expected)


def test_a_new_closure_and_new_values_give_the_same_program():
    first, second = (
        mods.record_of(Q, offsets=OFFSETS, **mods.t5(torch.randn(rows, 2))) for rows in (16, 20)
    )
    assert first.mods == second.mods


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()


@pytest.mark.parametrize(
    ("kind", "mod", "message"),
    [
        (TypeError, lambda s, b, h, i, j: s.cumsum(0), "a mod cannot use cumsum"),
        (TypeError, lambda s, b, h, i, j: torch.rand_like(s), "a mod cannot use rand_like"),
        (TypeError, lambda s, b, h, i, j: s + h.item(), "a mod cannot use item"),
        (TypeError, lambda s, b, h, i, j: s if i > j else -s, "a mod cannot branch.*torch.where"),
        (TypeError, lambda s, b, h, i, j: s & 1, "cannot use __and__ in this way"),
        (TypeError, lambda s, b, h, i, j: TABLE[s, 0], "an index must be an integer"),
        (TypeError, lambda s, b, h, i, j: TABLE[h, 0].add_(s), "add_ on a captured tensor"),
        (TypeError, lambda s, b, h, i, j: StraightThrough.apply(s), "inside an autograd.Function"),
        (TypeError, lambda s, b, h, i, j: None, "score_mod must return a tensor, got NoneType"),
        (ValueError, lambda s, b, h, i, j: s + TABLE[h], r"one number, got the shape \[3\]"),
        (ValueError, lambda s, b, h, i, j: s + torch.zeros(999), "1 to 256 elements at a time"),
        (IndexError, lambda s, b, h, i, j: s + TABLE[h, j], "index 3 of dimension 1 of a captured"),
        (IndexError, lambda s, b, h, i, j: s + TABLE[h, h, h], "3 indices to a tensor of 2"),
        (ZeroDivisionError, lambda s, b, h, i, j: s + i // j, "divides an integer by zero"),
    ],
)
def test_a_bad_score_mod_is_named(kind, mod, message):
    with pytest.raises(kind, match=message):
        c128.jagged_attention(Q, Q, Q, offsets=OFFSETS, score_mod=mod)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (TypeError, {"mask_mod": lambda b, h, i, j: i - j}, "must return a bool tensor, got torch"),
        (TypeError, {"score_mod": lambda s, b, h, i, j: i >= j}, "must return a score, got a bool"),
        (TypeError, {"mask_mod": Q}, "mask_mod must be a function, got Tensor"),
        (ValueError, {"softcap": 0.0}, "softcap must be positive, got 0.0"),
        (ValueError, {"dropout_p": 1.5}, "dropout_p must be at most 1, got 1.5"),
    ],
)
def test_a_bad_option_is_named(kind, options, message):
    with pytest.raises(kind, match=message):
        c128.jagged_attention(Q, Q, Q, offsets=OFFSETS, **options)


def test_a_refused_op_is_named_in_compiled_code_too():
    attend = torch.compile(c128.jagged_attention, fullgraph=True, backend="aot_eager")
    with pytest.raises(Exception, match="a mod cannot use cumsum"):
        attend(Q, Q, Q, offsets=OFFSETS, score_mod=lambda s, *_: s.cumsum(0))


def test_a_hidden_pair_may_index_outside_a_tensor():
    options = {"score_mod": lambda s, b, h, i, j: s + TABLE[h, i - j], "window": (2, 0)}
    assert not c128.jagged_attention(Q, Q, Q, offsets=OFFSETS, **options).any()


@pytest.mark.parametrize(
    ("version", "instruction", "message"),
    [
        (2, ["constant", "float", [], 1], "it has version 2, and this release reads 1"),
        (1, ["system", "float", [], None], "there is no op 'system'"),
        (1, ["input", "float", [], "exit()"], "input has the wrong operands"),
        (1, ["constant", "float", [], "exit()"], "could not convert"),
        (1, ["neg", "float", [5], None], "out of range"),
    ],
)
def test_a_stored_program_is_checked(version, instruction, message):
    stored = {"version": version, "instructions": [instruction], "results": [0, 0, 0]}
    with pytest.raises(ValueError, match=f"mods is not a valid program: .*{message}"):
        loads(json.dumps(stored))
