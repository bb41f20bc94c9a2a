"""The registrations in `torch.ops.c128`."""

from functools import partial

import pytest
import torch
from harness import assert_same_bits, offsets_of, pick, pipeline, random_inputs, run
from torch.nested import nested_tensor_from_jagged

import c128_inductor as c128

ops = torch.ops.c128


def calls(target):
    """Arguments for each op. The backward ops are not differentiable themselves."""
    offsets = offsets_of([130, 5], target.device)
    table = ops.plan(offsets, None, 140, 128, target.backend)
    fixed = random_inputs(140, target.device, target.dtype)
    fixed["entries"] = fixed["values"][:3].clone()
    leaves = {k: x.detach().requires_grad_(k not in ("cos", "sin")) for k, x in fixed.items()}

    def pooling(tensors):
        return pick(tensors, "kv", "score", "ape").values()

    def attention(t, full=True):
        optional = [t[name] if full else None for name in ("entries", "sink", "cos", "sin")]
        return t["q"], t["kv"], optional[0], table, *optional[1:], 128, 128, 0.1, 1e-6, None

    def backward(full):
        out, lse = ops.attention_forward(*attention(fixed, full), target.backend)
        return out.clone(), lse.clone() if full else None, out, lse, *attention(fixed, full)

    inner = {
        "plan": (offsets, None, 140, 128),
        "compress_forward": (
            *pooling(leaves),
            table,
            3,
            "float32" if target.device == "cpu" else "bfloat16",
            False,
        ),
        "compress_backward": (fixed["entries"], *pooling(fixed), table, False),
        "attention_forward": attention(leaves),
        "attention_forward bare": attention(leaves, full=False),
        "attention_backward": backward(full=True),
        "attention_backward bare": backward(full=False),
    }
    q, kv, entries, _, sink, cos, sin, *_ = attention(leaves)
    return {name: (*arguments, target.backend) for name, arguments in inner.items()} | {
        "read_size": (offsets[-1],),
        "require": (offsets >= 0, "offsets must not be negative"),
        "compress": (*pooling(leaves), offsets),
        "compressed_attention": (q, kv, entries, offsets, 128, 128, sink, None, 1e-6, cos, sin),
    }


@pytest.mark.parametrize(
    "name",
    [
        "plan",
        "read_size",
        "require",
        "compress",
        "compress_forward",
        "compress_backward",
        "compressed_attention",
        "attention_forward",
        "attention_forward bare",
        "attention_backward",
        "attention_backward bare",
    ],
)
def test_opcheck_passes(target, name):
    verdicts = torch.library.opcheck(getattr(ops, name.split()[0]).default, calls(target)[name])
    assert set(verdicts.values()) == {"SUCCESS"}


def test_gradcheck_passes_for_both_ops_and_both_results(device):
    inputs = random_inputs(14, device, torch.float64, heads=2, channels=4, pairs=1, ratio=3)
    rope = {name: inputs.pop(name) for name in ("cos", "sin")}
    options = {"offsets": offsets_of([8, 0, 4], device), "ratio": 3, "window": 2}
    leaves = {name: x.requires_grad_() for name, x in inputs.items()}
    with c128.use_backend("torch"):
        assert torch.autograd.gradcheck(partial(pipeline, **rope, **options), [*leaves.values()])
        assert torch.autograd.gradcheck(
            partial(c128.compress, offsets=options["offsets"]),
            [*pick(leaves, "kv", "score", "ape").values()],
        )


@pytest.mark.parametrize("jagged", [False, True], ids=["packed", "jagged"])
def test_the_ops_equal_the_functions(target, jagged):
    offsets = offsets_of([130, 170], target.device)

    def through_ops(q, kv, values, score, ape, sink, cos, sin):
        if jagged:
            per_token = (q, kv, values, score, cos, sin)
            q, kv, values, score, cos, sin = (
                nested_tensor_from_jagged(x, offsets) for x in per_token
            )
        given = None if jagged else offsets
        entries = ops.compress(values, score, ape, given)
        results = ops.compressed_attention(
            q, kv, entries, given, ratio=128, sink=sink, q_norm_eps=1e-6, cos=cos, sin=sin
        )
        return tuple(x.values() if jagged else x for x in results)

    inputs = random_inputs(300, target.device, target.dtype)
    assert_same_bits(run(through_ops, inputs), run(partial(pipeline, offsets=offsets), inputs))


def test_rope_gets_no_gradient():
    q, kv, cos, sin = pick(random_inputs(4, "cpu", torch.float32), "q", "kv", "cos", "sin").values()
    rope = (cos.requires_grad_(), sin.requires_grad_())
    out = c128.compressed_attention(q, kv, offsets=offsets_of([4], "cpu"), rope=rope)
    assert not out.requires_grad


def test_the_schemas_that_exported_programs_hold_do_not_change():
    attention = (
        "Tensor q, Tensor kv, Tensor? entries, Tensor table, Tensor? sink, Tensor? cos, "
        "Tensor? sin, int ratio, int window, float scale, float? q_norm_eps, Tensor? indices, "
        "str? backend=None"
    )
    jagged = (
        "Tensor q, Tensor k, Tensor v, Tensor table, Tensor kv_table, Tensor? sink, bool causal, "
        "int? window, float scale, str? backend=None"
    )
    released = [
        "jagged_attention(Tensor q, Tensor k, Tensor v, Tensor? offsets=None, "
        "Tensor? kv_offsets=None, bool causal=False, int? window=None, Tensor? sink=None, "
        "float? scale=None) -> (Tensor out, Tensor lse)",
        f"jagged_forward({jagged}) -> (Tensor out, Tensor lse)",
        f"jagged_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, {jagged}) "
        "-> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor? grad_sink)",
        "plan(Tensor offsets, Tensor? lengths, SymInt rows, int ratio, str? backend=None) "
        "-> Tensor table",
        "read_size(Tensor size) -> SymInt",
        "require(Tensor condition, str message) -> ()",
        "compress(Tensor kv, Tensor score, Tensor ape, Tensor? offsets=None, "
        "ScalarType? out_dtype=None, bool overlap=False) -> Tensor",
        "compress_forward(Tensor kv, Tensor score, Tensor ape, Tensor table, SymInt rows, "
        "str out_dtype, bool overlap, str? backend=None) -> Tensor entries",
        "compress_backward(Tensor grad_entries, Tensor kv, Tensor score, Tensor ape, Tensor table, "
        "bool overlap, str? backend=None) -> (Tensor grad_kv, Tensor grad_score, Tensor grad_ape)",
        "compressed_attention(Tensor q, Tensor kv, Tensor? entries=None, Tensor? offsets=None, "
        "int? ratio=None, int window=128, Tensor? sink=None, float? scale=None, "
        "float? q_norm_eps=None, Tensor? cos=None, Tensor? sin=None, Tensor? indices=None) "
        "-> (Tensor out, Tensor lse)",
        f"attention_forward({attention}) -> (Tensor out, Tensor lse)",
        "attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, "
        f"{attention}) -> (Tensor grad_q, Tensor grad_kv, Tensor? grad_entries, Tensor? grad_sink)",
        "paged_prefill(Tensor(a!) kv_buffer, Tensor kv_input, Tensor ape, Tensor plan_c, "
        "Tensor plan_w, Tensor(b!) out, bool overlap, bool zero_rest, str? backend=None) -> ()",
        "paged_decode(Tensor(a!) kv_buffer, Tensor kv_input, Tensor ape, Tensor plan_d, "
        "Tensor(b!) out, bool overlap, bool zero_rest, str? backend=None) -> ()",
    ]
    for text in released:
        old = torch._C.parse_schema(f"c128::{text}")
        assert getattr(ops, text.partition("(")[0]).default._schema.is_backward_compatible_with(old)
