"""`c128.interop`."""

import inspect
from functools import partial

import pytest
import torch
from torch.nn.attention import varlen

from c128_inductor.interop import AuxRequest, flash_attn_varlen_func, varlen_attn
from tests.support.harness import assert_matches, assert_same_bits, offsets_of

QUERIES, KEYS = [5, 0, 20, 1], [9, 3, 20, 7]
HEADS, WIDTH = 4, 64


def inputs_for(lengths, kv_lengths, device="cpu", dtype=torch.float64, kv_heads=2):
    sizes = {"q": (sum(lengths), HEADS)} | dict.fromkeys("kv", (sum(kv_lengths), kv_heads))
    return {n: torch.randn(*size, WIDTH, device=device, dtype=dtype) for n, size in sizes.items()}


def plain(lengths, kv_lengths, q, k, v, causal=False, window_size=(-1, -1), **options):
    """flash-attn's definition, for one sequence at a time. It gives `out` and `lse` `[H, N]`."""
    scale, softcap = options.get("softmax_scale", WIDTH**-0.5), options.get("softcap", 0)
    slopes = options.get("alibi_slopes", q.new_zeros(HEADS)).to(q).expand(len(lengths), HEADS)
    left, right = window_size[0], 0 if causal else window_size[1]
    k, v = (x.repeat_interleave(HEADS // x.shape[1], 1).split(kv_lengths) for x in (k, v))
    outs, lses = [], []
    for queries, keys, values, slope in zip(q.split(lengths), k, v, slopes, strict=True):
        logits = torch.einsum("ihd,jhd->hij", queries, keys) * scale
        logits = softcap * (logits / softcap).tanh() if softcap > 0 else logits
        ahead = (torch.arange(-len(keys), 0) - torch.arange(-len(queries), 0)[:, None]).to(q.device)
        hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
        logits = (logits - slope[:, None, None] * ahead.abs()).masked_fill(hidden, -torch.inf)
        outs.append(torch.einsum("hij,jhd->ihd", logits.softmax(2).nan_to_num(), values))
        lses.append(logits.logsumexp(2))
    return torch.cat(outs), torch.cat(lses, 1)


def bounds(lengths, kv_lengths, device="cpu"):
    """The four arguments that follow the tensors."""
    offsets = offsets_of(lengths, device, torch.int32)
    kv_offsets = offsets if kv_lengths is lengths else offsets_of(kv_lengths, device, torch.int32)
    return offsets, kv_offsets, max(lengths), max(kv_lengths)


def flash(lengths, kv_lengths, q, k, v, **options):
    arguments = q, k, v, *bounds(lengths, kv_lengths, q.device)
    return flash_attn_varlen_func(*arguments, return_attn_probs=True, **options)[:2]


def pytorchs(lengths, kv_lengths, q, k, v, **options):
    arguments = q, k, v, *bounds(lengths, kv_lengths, q.device)
    return varlen_attn(*arguments, return_aux=AuxRequest(lse=True), enable_gqa=True, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "softmax_scale": 0.4, "deterministic": True},
        {"causal": True, "window_size": (3, 5)},
        {"window_size": (0, 0)},
        {"window_size": [2, 3]},
        {"window_size": (2, -1)},
        {"window_size": (-7, 1), "softcap": -1.0},
        {"softcap": 1.5},
        {"alibi_slopes": (HEADS,), "causal": True},
        {"alibi_slopes": (len(QUERIES), HEADS), "softcap": 1.5},
    ],
    ids=str,
)
@pytest.mark.parametrize("kv_lengths", [QUERIES, KEYS], ids=["self", "cross"])
def test_flash_attn_varlen_func_follows_its_definition(options, kv_lengths):
    if "alibi_slopes" in options:
        options = options | {"alibi_slopes": torch.rand(options["alibi_slopes"])}
    ours, theirs = (partial(f, QUERIES, kv_lengths, **options) for f in (flash, plain))
    assert_matches(ours, theirs, inputs_for(QUERIES, kv_lengths))


def test_alibi_a_soft_cap_and_a_window_together_in_bf16(device):
    slopes = torch.rand(HEADS, device=device)
    options = {"alibi_slopes": slopes, "softcap": 1.5, "window_size": (6, 3)}
    ours, theirs = (partial(f, QUERIES, KEYS, **options) for f in (flash, plain))
    assert_matches(ours, theirs, inputs_for(QUERIES, KEYS, device, torch.bfloat16))


@pytest.mark.parametrize("window_size", [(-1, -1), (-1, 0), (3, 0), (2, 3)], ids=str)
def test_varlen_attn_follows_its_definition(window_size):
    ours = partial(pytorchs, QUERIES, KEYS, window_size=window_size, scale=0.4, num_splits=1)
    theirs = partial(plain, QUERIES, KEYS, window_size=window_size, softmax_scale=0.4)
    assert_matches(ours, theirs, inputs_for(QUERIES, KEYS))


def test_varlen_attn_equals_pytorchs(gpu):
    lengths = [5, 20, 70]
    inputs = inputs_for(lengths, lengths, gpu, torch.bfloat16, HEADS)
    arguments = *inputs.values(), *bounds(lengths, lengths, gpu)
    options = {"window_size": (2, 3), "return_aux": AuxRequest(lse=True)}
    ours, theirs = (f(*arguments, **options) for f in (varlen_attn, varlen.varlen_attn))
    rounding = 2 * torch.finfo(torch.bfloat16).eps * inputs["v"].abs().max().item()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=rounding)


def test_varlen_attn_has_every_parameter_of_pytorchs():
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(f).parameters.values()]
        for f in (varlen_attn, varlen.varlen_attn)
    )
    assert ours[: len(theirs)] == theirs


def test_fewer_heads_of_keys_need_enable_gqa_where_pytorch_has_it():
    inputs = inputs_for(QUERIES, KEYS)
    call = partial(varlen_attn, *inputs.values(), *bounds(QUERIES, KEYS))
    if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters:
        with pytest.raises(ValueError, match="unless enable_gqa is set"):
            call()
    else:
        torch.testing.assert_close(call(), plain(QUERIES, KEYS, **inputs)[0])


def test_queries_before_the_first_key_give_zero():
    inputs = inputs_for([6, 2], [2, 0])
    ours, theirs = (f([6, 2], [2, 0], **inputs, causal=True) for f in (flash, plain))
    torch.testing.assert_close(ours, theirs)
    assert not ours[0][:4].any()


def test_the_same_offsets_serve_keys_with_more_padding():
    q, k, v = inputs_for([9], [12]).values()
    out = flash_attn_varlen_func(q, k, v, *bounds(lengths := [4, 5], lengths))
    torch.testing.assert_close(out, plain(lengths, lengths, q, k[:9], v[:9])[0])


def test_seqused_k_hides_the_rest_of_each_slot():
    q, k, v = inputs_for(QUERIES, [24] * 4).values()
    used = torch.tensor(KEYS, dtype=torch.int32)
    is_used = (torch.arange(24) < used[:, None]).flatten()
    k[~is_used] = v[~is_used] = torch.nan
    torch.testing.assert_close(
        pytorchs(QUERIES, [24] * 4, q, k, v, seqused_k=used, window_size=(-1, 0)),
        plain(QUERIES, KEYS, q, k[is_used], v[is_used], causal=True),
    )


def test_a_block_table_gathers_each_sequences_pages():
    inputs = inputs_for(QUERIES, KEYS)
    table = torch.tensor([[6, 1, -1], [3, 99, 99], [7, 2, 5], [4, 4, 0]])
    rows = torch.cat([table[b, torch.arange(n) // 8] * 8 for b, n in enumerate(KEYS)])
    rows += torch.cat([torch.arange(n) % 8 for n in KEYS])
    q, (k, v) = inputs["q"], inputs["k"].new_full((2, 8, 8, 2, WIDTH), torch.nan)
    k.flatten(0, 1)[rows], v.flatten(0, 1)[rows] = inputs["k"], inputs["v"]

    expected = plain(QUERIES, KEYS, **inputs, causal=True)
    ours = flash(QUERIES, KEYS, q, k, v, causal=True, block_table=table.int())
    torch.testing.assert_close(ours, expected)
    paged = {"block_table": table, "seqused_k": table.new_tensor(KEYS), "enable_gqa": True}
    out = varlen_attn(
        q, k, v, offsets_of(QUERIES, "cpu"), None, 20, 20, window_size=(-1, 0), **paged
    )
    torch.testing.assert_close(out, expected[0])


def test_dropout_follows_the_seed():
    arguments = *inputs_for(QUERIES, KEYS).values(), *bounds(QUERIES, KEYS)

    def draw(seed):
        torch.manual_seed(seed)
        return flash_attn_varlen_func(*arguments, 0.5)

    assert_same_bits(draw(1), draw(1))
    assert not torch.equal(draw(1), draw(2))


@pytest.mark.parametrize("function", [flash, pytorchs])
def test_autocast_narrows_the_inputs(function):
    inputs = inputs_for(QUERIES, KEYS, dtype=torch.float32)
    expected = function(QUERIES, KEYS, **{name: x.bfloat16() for name, x in inputs.items()})
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(function(QUERIES, KEYS, **inputs), expected)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_batches_of_any_longest_length(backend):
    slopes, window = torch.rand(HEADS), (2, 3)

    def both(q, k, v, *bounds):
        out = flash_attn_varlen_func(q, k, v, *bounds, causal=True, alibi_slopes=slopes)
        return out + varlen_attn(q, k, v, *bounds, window_size=window, enable_gqa=True)

    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend=backend)
    for lengths in (QUERIES, KEYS), ([3, 8, 2, 2, 4, 9], [4, 30, 2, 5, 4, 9]):

        def expected(lengths=lengths, **inputs):
            out = plain(*lengths, **inputs, causal=True, alibi_slopes=slopes)[0]
            return out + plain(*lengths, **inputs, window_size=window)[0]

        def ours(q, k, v, lengths=lengths):
            return compiled(q, k, v, *bounds(*lengths))

        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_matches(ours, expected, inputs_for(*lengths))


PAGES = dict.fromkeys("kv", torch.zeros(4, 2, 2, 8))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"return_attn_probs": True, "dropout_p": 0.1}, "return_attn_probs must be False"),
        ({"dropout_p": 1.5}, "dropout_p must"),
        ({"softmax_scale": "1"}, "softmax_scale must be a float"),
        ({"window_size": 4}, "window_size must be a pair"),
        ({"window_size": (None, 0)}, "window_size must be an int"),
        ({"alibi_slopes": torch.ones(3)}, r"alibi_slopes must have shape \[2\]"),
        ({"alibi_slopes": torch.ones(1, 2)}, r"alibi_slopes must have shape \[2, 2\]"),
        ({"cu_seqlens_q": torch.tensor([0, 5, 4])}, "cu_seqlens_q must not decrease"),
        ({"cu_seqlens_k": torch.tensor([0, 2, 9])}, "cu_seqlens_k must end within"),
        ({"cu_seqlens_k": torch.tensor([0, 6])}, r"cu_seqlens_k must have shape \[3\]"),
        ({"block_table": torch.zeros(2, 2).int()}, "k must have shape .* beside block_table"),
        ({"block_table": torch.zeros(2, 1).int(), **PAGES}, "cu_seqlens_k must give lengths"),
        ({"block_table": torch.full((2, 2), 4), **PAGES}, "block_table must list only pages"),
    ],
)
def test_flash_attn_varlen_func_names_a_bad_argument(change, message):
    arguments = dict.fromkeys("qkv", torch.zeros(6, 2, 8)) | {"max_seqlen_q": 4, "max_seqlen_k": 4}
    arguments |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], torch.tensor([0, 2, 6]))
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        flash_attn_varlen_func(**arguments | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": torch.zeros(1, 6, 2, 8)}, r"query must have shape \[N, H, D\]"),
        ({"value": torch.zeros(6, 2, 8).half()}, "value must have dtype torch.float32"),
        ({"cu_seq_k": None}, "cu_seq_k must be a tensor"),
        ({"return_aux": True}, "return_aux must be an AuxRequest"),
        ({"num_splits": -1}, "num_splits must be at least 0"),
        ({"seqused_k": torch.tensor([3, 1])}, "seqused_k must give lengths"),
        (
            {"block_table": torch.zeros(2, 2).int(), "key": PAGES["k"], "value": PAGES["v"]},
            "seqused_k must be given with block_table",
        ),
    ],
)
def test_varlen_attn_names_a_bad_argument(change, message):
    arguments = dict.fromkeys(["query", "key", "value"], torch.zeros(6, 2, 8))
    arguments |= dict.fromkeys(["cu_seq_q", "cu_seq_k"], torch.tensor([0, 2, 6]))
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        varlen_attn(**arguments | {"max_q": 4, "max_k": 4} | change)
