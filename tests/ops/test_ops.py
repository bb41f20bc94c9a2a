"""The registrations in `torch.ops.c128`."""

from functools import partial

import pytest
import torch
from torch.nested import nested_tensor_from_jagged

import c128_inductor as c128
from tests.support.decode import Step
from tests.support.harness import (
    ROOT,
    assert_same_bits,
    offsets_of,
    pick,
    pipeline,
    random_inputs,
    run,
)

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


@pytest.mark.parametrize("listed", [False, True])
def test_opcheck_passes_for_a_decode(target, listed):
    sizes = {"heads": 8, "channels": 128, "pairs": 32}
    step = Step([(40, 1), (2, 2)], torch.bfloat16, target.device, listed=listed, **sizes)
    for pool in step.pools:
        pool.nan_to_num_()  # opcheck takes a NaN for a changed input
    verdicts = torch.library.opcheck(ops.decode.default, step.arguments(target.backend))
    assert set(verdicts.values()) == {"SUCCESS"}


@pytest.mark.parametrize("rows", [0, 5])
def test_opcheck_passes_for_the_chunk_planner(device, rows):
    verdicts = torch.library.opcheck(
        ops.chunks.default, (offsets_of([130, 5], device), 64, 140, rows)
    )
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
    """Lines are only ever added to the file."""
    lines = (ROOT / "tests" / "ops" / "schemas.txt").read_text().splitlines()
    released = [torch._C.parse_schema(line) for line in lines]
    for old in released:
        assert getattr(ops, old.name[6:]).default._schema.is_backward_compatible_with(old), old
    registered = {name for name in torch._C._dispatch_get_all_op_names() if "c128::" in name}
    assert registered == {old.name for old in released}


def test_modes_and_the_profiler_see_a_call_that_needs_no_gradient():
    """Without them such a call goes straight to its launcher."""
    q = torch.randn(1, 5, 2, 8)
    attend, op = lambda: c128.compressed_attention(q, q[:, :, 0], scale=1), "attention_forward"

    class Calls(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    seen = []
    with Calls():
        dispatched = attend()
    with torch.profiler.profile() as profile:
        attend()
    assert f"c128.{op}.default" in seen
    assert f"c128::{op}" in [event.name for event in profile.events()]
    assert torch.equal(attend(), dispatched)
