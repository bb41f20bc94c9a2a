"""Bad input gets an error that names the argument, what it was and what was expected."""

import re
from functools import partial

import pytest
import torch
from torch.nested import nested_tensor_from_jagged

import c128_inductor as c128
from tests.support.harness import python

Q, KV, APE, ANGLES = torch.ones(9, 2, 8), torch.ones(9, 8), torch.ones(4, 8), torch.ones(9, 2)
OFFSETS = torch.tensor([0, 4, 9])
JAGGED_Q, JAGGED_KV = (nested_tensor_from_jagged(x, OFFSETS) for x in (Q, KV))

compress = partial(c128.compress, kv=KV, score=KV, ape=APE, offsets=OFFSETS)
attend = partial(c128.compressed_attention, q=Q, kv=KV, offsets=OFFSETS)
dense = partial(attend, q=Q[None], kv=KV[None], offsets=None)
jagged = partial(attend, q=JAGGED_Q, kv=JAGGED_KV, offsets=None)
cross = partial(c128.jagged_attention, q=Q, k=Q, v=Q, offsets=OFFSETS)
topk = partial(c128.index_topk, index_q=Q, weights=ANGLES, k=2, offsets=OFFSETS)
rope = partial(c128.apply_rope, x=KV, cos=ANGLES, sin=ANGLES)

BAD_TYPES = [
    (compress, {"kv": KV.long()}, "kv must have dtype torch.float16 or .*, got torch.int64"),
    (compress, {"score": KV.half()}, "score must have dtype torch.float32, got torch.float16"),
    (compress, {"ape": None}, "ape must be a tensor, got NoneType"),
    (compress, {"out_dtype": torch.int32}, "out_dtype must be .*, got torch.int32"),
    (compress, {"offsets": [0, 9]}, "offsets must be a tensor, got list"),
    (compress, {"offsets": OFFSETS.float()}, "offsets must have dtype torch.int32 or torch.int64"),
    (attend, {"kv": KV.double()}, "kv must have dtype torch.float32, got torch.float64"),
    (attend, {"entries": KV.half(), "ratio": 4}, "entries must have dtype torch.float32"),
    (cross, {"kv_offsets": [0, 4, 9]}, "kv_offsets must be a tensor, got list"),
    (attend, {"window": 2.5}, "window must be an int, got float"),
    (attend, {"scale": "1"}, "scale must be a float, got str"),
    (attend, {"rope": ANGLES}, r"rope must be the pair \(cos, sin\), got Tensor"),
    (attend, {"kv": JAGGED_KV}, "kv must be an ordinary tensor in this packed batch"),
    (jagged, {"kv": KV}, "kv must be a NestedTensor as q is"),
    (c128.positions, {"offsets": OFFSETS}, "rows must be given"),
    (lambda ratios: c128.Batch(OFFSETS, 9, ratios=ratios), {"ratios": 4}, "a list of ints, got 4"),
    (lambda ratios: c128.Batch(OFFSETS, 9, ratios=ratios), {"ratios": None}, "ints, got NoneType"),
]
BAD_VALUES = [
    (compress, {"score": KV[:5]}, "score must have shape [9, 8] in this packed batch, got [5, 8]"),
    (compress, {"ape": APE[:, :6]}, "ape must have shape [R, 8], got [4, 6]"),
    (compress, {"ape": APE[:0]}, "the row count of ape must be at least 1, got 0"),
    (compress, {"ape": APE.to("meta")}, "ape must be on cpu with the other inputs, got meta"),
    (compress, {"offsets": None}, "[B, T, D] (a packed batch needs offsets), got [9, 8]"),
    (compress, {"offsets": OFFSETS[None]}, "offsets must have shape [B + 1], got [1, 3]"),
    (compress, {"offsets": OFFSETS[:0]}, "offsets must hold at least its leading 0"),
    (compress, {"offsets": OFFSETS.to("meta")}, "offsets must be on cpu with kv, got meta"),
    (compress, {"offsets": c128.Batch(OFFSETS, 12)}, "kv must have shape [12, D] in this packed"),
    (attend, {"q": Q[None]}, "q must have shape [N, H, D] beside offsets, got [1, 9, 2, 8]"),
    (attend, {"entries": KV}, "ratio must be given with entries"),
    (attend, {"entries": KV, "ratio": 0}, "ratio must be at least 1, got 0"),
    (
        attend,
        {"entries": compress(), "ratio": 128},
        "must be 4, at which entries was made, got 128",
    ),
    (dense, {"entries": c128.compress(KV[None], KV[None], APE), "ratio": 8}, "ratio must be 4"),
    (topk, {"index_keys": compress(), "ratio": 128}, "must be 4, at which index_keys was made"),
    (attend, {"window": -3}, "window must be at least 1, got -3"),
    (attend, {"sink": torch.ones(3)}, "sink must have shape [2], got [3]"),
    (attend, {"q_norm_eps": -1.0}, "q_norm_eps must be at least 0, got -1.0"),
    (attend, {"rope": (KV, KV)}, "cos and sin must have at most 4 columns"),
    (attend, {"rope": (ANGLES, KV)}, "sin must have shape [9, 2] in this packed batch, got [9, 8]"),
    (dense, {"entries": KV[None, :1], "ratio": 4}, "must have 2 rows a sequence at ratio 4, got 1"),
    (jagged, {"offsets": OFFSETS}, "offsets must be None: q is a NestedTensor"),
    (
        jagged,
        {"q": JAGGED_KV},
        "q must have shape [2, j, H, D] in this jagged batch, got [2, j, 8]",
    ),
    (jagged, {"q": JAGGED_Q.transpose(1, 2)}, "got dimension 2: pass q.transpose(1, 2)"),
    (rope, {"x": Q}, "cos must have shape [*, *, P / 2] to have the dimensions of x, got [9, 2]"),
    (rope, {"x": KV[:5]}, "cos must broadcast to x, got [9, 2] and [5, 8]"),
]
BAD_CONTENTS = [
    (compress, {"offsets": torch.tensor([1, 9])}, "offsets must start at 0"),
    (compress, {"offsets": torch.tensor([0, 6, 4])}, "offsets must not decrease"),
    (compress, {"offsets": torch.tensor([0, 2**32 + 4])}, "must end within the batch's 9 rows"),
    (cross, {"kv_offsets": torch.tensor([1, 4, 9])}, "kv_offsets must start at 0"),
    (cross, {"kv_offsets": torch.tensor([0, 6, 4])}, "kv_offsets must not decrease"),
    (cross, {"kv_offsets": torch.tensor([0, 4, 10])}, "kv_offsets must end within"),
    (attend, {"entries": KV[:1], "ratio": 4}, "entries has 1 rows, too few for this batch"),
    (
        jagged,
        {"kv": nested_tensor_from_jagged(KV, torch.tensor([0, 5, 9]))},
        "kv must have the offsets and lengths of q",
    ),
    (
        jagged,
        {"entries": c128.compress(JAGGED_KV, JAGGED_KV, APE) * 2, "ratio": 2},
        "entries must have the lengths of q over the ratio",
    ),
    (
        c128.positions,
        {"offsets": nested_tensor_from_jagged(KV, OFFSETS, lengths=torch.tensor([5, 1]))},
        "lengths must lie between 0 and the distance to the next offset",
    ),
]
CASES = [pytest.param(TypeError, *case, id=case[2]) for case in BAD_TYPES] + [
    pytest.param(ValueError, function, change, re.escape(message), id=message)
    for function, change, message in BAD_VALUES + BAD_CONTENTS
]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(("kind", "function", "change", "message"), CASES)
def test_bad_input_is_named(kind, function, change, message, compiled):
    call = partial(function, **change)
    function = call.func
    if compiled:
        function = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    with pytest.raises(kind, match=message):
        function(**call.keywords)


def test_a_check_of_values_survives_inductor():
    other = nested_tensor_from_jagged(KV, torch.tensor([0, 5, 9]))
    with pytest.raises(ValueError, match="kv must have the offsets and lengths of q"):
        torch.compile(c128.compressed_attention, fullgraph=True)(JAGGED_Q, other)


@pytest.mark.parametrize("rates", [64, {"heavy": 64}], ids=str)
def test_a_config_needs_the_ratio_of_its_layer_type(rates):
    with pytest.raises(TypeError, match="compress_rates must be a dict that holds 'heavily_"):
        c128.nn.AttentionConfig(compress_rates=rates)


def test_a_scale_that_is_not_finite_is_refused():
    with pytest.raises(ValueError, match="scale must be finite, got nan"):
        attend(scale=torch.nan)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_strided_nested_tensor_is_told_its_layout():
    with pytest.raises(TypeError, match=r"build it with layout=torch\.jagged"):
        jagged(q=torch.nested.nested_tensor([Q[:4], Q[4:]]))


@pytest.mark.slow
@pytest.mark.parametrize(("end", "entry_rows", "word"), [(999, 9, "offsets"), (300, 1, "entries")])
def test_bad_contents_trip_a_device_assertion(gpu, target, end, entry_rows, word):
    """In a process of its own, since the assertion ends the CUDA context."""
    if target.device != gpu:
        pytest.skip("the CPU raises ValueError")
    script = f"""if True:
        import torch, c128_inductor as c128
        q = torch.ones(300, 8, 128, device="cuda", dtype=torch.bfloat16)
        ends = torch.tensor([0, {end}], device="cuda")
        with c128.use_backend("{target.backend}"):
            c128.compressed_attention(q, q[:, 0], q[:{entry_rows}, 0], offsets=ends, ratio=128)
        torch.cuda.synchronize()"""
    process = python("-c", script)
    assert process.returncode != 0
    assert re.search(f"Assertion.*{word}", process.stdout + process.stderr)
