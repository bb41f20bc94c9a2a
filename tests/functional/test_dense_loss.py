"""`indexer_loss(indices=None)`, judged by the formula over a list of every entry."""

from functools import partial

import pytest
import torch
from torch.export import Dim
from torch.nested import nested_tensor_from_jagged
from torch.utils.flop_counter import FlopCounterMode

import c128_inductor as c128
from c128_inductor._ops.indexer import divergence_forward
from c128_inductor.kernels.common import formulas
from c128_inductor.kernels.indexer.divergence import torch as torch_backend
from c128_inductor.kernels.indexer.divergence.listed import Backend
from c128_inductor.kernels.indexer.scores import torch as scores_torch
from c128_inductor.kernels.indexer.target import torch as target_torch
from tests.support.harness import (
    LargestTensor,
    assert_matches,
    assert_results_match,
    assert_same_bits,
    deterministic,
    offsets_of,
    run,
)
from tests.support.indexer import RATIO, attention_results, indexer_inputs, loss, plain_loss
from tests.support.packages import Function

LENGTHS, ROWS, SIZES = [50, 0, 3, 21], 76, {"heads": 3, "channels": 16, "pairs": 2}


def case(dtype, device="cpu", lengths=LENGTHS, rows=ROWS, sizes=SIZES):
    every = torch.arange(max(lengths) // RATIO, device=device).expand(rows, -1)
    constants = attention_results(lengths, rows, every, dtype, **sizes)
    dense = partial(loss, offsets_of(lengths, device), **constants | {"indices": None})
    return dense, constants, indexer_inputs(rows, device, dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_the_loss_and_its_gradients_cover_every_visible_entry(device, dtype, monkeypatch):
    for name in "_CPU_BLOCK_ELEMENTS", "_GPU_BLOCK_ELEMENTS":
        monkeypatch.setattr(formulas, name, 4000)
    dense, constants, inputs = case(dtype, device)
    with c128.use_backend("torch"):
        assert_matches(dense, partial(plain_loss, LENGTHS, constants), inputs)


@pytest.mark.parametrize(
    ("sizes", "block_elements"),
    [({}, 1 << 16), ({"heads": 72, "channels": 576}, 1 << 26)],
    ids=["small", "latent"],
)
def test_every_backend_gives_the_loss_in_any_number_of_blocks(
    target, monkeypatch, sizes, block_elements
):
    monkeypatch.setattr(formulas, "_GPU_BLOCK_ELEMENTS", block_elements)
    lengths = LENGTHS if target.device == "cpu" else [700, 0, 3, 290]
    dense, constants, inputs = case(torch.bfloat16, target.device, lengths, sum(lengths) + 2, sizes)
    inputs["weights"] /= 16
    ours = run(dense, inputs)
    assert_results_match(ours, partial(plain_loss, lengths, constants), inputs)
    with deterministic():
        expected = run(dense, inputs)
        for x in constants["q"], constants["entries"], constants["lse"], *inputs.values():
            x[-2:] = torch.nan
        assert_same_bits(run(dense, inputs), expected)


def test_the_kernels_never_wait_for_the_device(fast_gpu):
    dense, _, inputs = case(torch.bfloat16, fast_gpu, sizes={})
    expected = run(dense, inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours = run(dense, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(ours["out"], expected["out"])


def test_triton_takes_blocks_that_cut_sequences_among_padding_of_nan(interpreter, monkeypatch):
    monkeypatch.setattr(formulas, "_CPU_BLOCK_ELEMENTS", 2 * 10 * 7)  # 7 tokens
    lengths = [17, 0, 3, 13]
    dense, constants, inputs = case(torch.bfloat16, interpreter, lengths, 35)
    plain = partial(plain_loss, lengths, {name: x.clone() for name, x in constants.items()})
    clean = {name: x.clone() for name, x in inputs.items()}
    for x in constants["q"], constants["entries"], constants["lse"], *inputs.values():
        x[-2:] = torch.nan
    assert_results_match(run(dense, inputs), plain, clean)


def test_padding_and_spare_rows_may_hold_nan():
    dense, constants, inputs = case(torch.float32)
    expected = run(dense, inputs)
    for x in constants["q"], constants["entries"], *inputs.values():
        x[-2:] = torch.nan
    assert_same_bits(run(dense, inputs), expected)


def test_the_loss_of_latent_attention_matches_the_listed_one():
    q, kv, offsets = torch.randn(20, 2, 576), torch.randn(20, 576), torch.tensor([0, 7, 20])
    every = torch.arange(13).expand(20, -1)
    every = every.where(every <= c128.positions(offsets, 20)[:, None], -1)
    _, lse = c128.sparse_attention(q, kv, every, offsets=offsets, value_dim=512, return_lse=True)
    inputs = indexer_inputs(20, "cpu", torch.float32) | {"index_keys": torch.randn(22, 64) / 8}
    given = {"q": q, "entries": kv, "lse": lse, "ratio": 1, "offsets": offsets}
    dense, listed = (
        partial(torch.ops.c128.indexer_loss, indices=x, **given) for x in (None, every)
    )
    torch.testing.assert_close(run(dense, inputs), run(listed, inputs))


def inner_arguments(rows):
    x = torch.randn(rows, 2, 8)
    table = torch.ops.c128.plan(offsets_of([rows], "cpu"), None, rows, 1)
    indexer = {"index_q": x + 1, "index_keys": x[:, 0] + 1, "weights": x[..., 0] + 1}
    attended = {"q": x, "entries": x[:, 1].clone(), "lse": x[..., 1].clone(), "table": table}
    return indexer, attended | {
        "cos": None,
        "sin": None,
        "ratio": 1,
        "scale": 0.3,
        "q_norm_eps": None,
    }


def test_opcheck_passes_and_flops_count_the_visible_pairs():
    indexer, attended = inner_arguments(10)
    leaves = [x.requires_grad_() for x in indexer.values()]
    op = divergence_forward.overload
    assert set(torch.library.opcheck(op, (*leaves, *attended.values())).values()) == {"SUCCESS"}
    with FlopCounterMode(display=False) as counter:
        op(*leaves, *attended.values()).sum().backward()
    assert counter.get_total_flops() == (2 + 4) * 2 * 55 * 2 * 8


@pytest.mark.parametrize(
    "backend", [torch_backend, Backend(scores_torch, target_torch)], ids=["torch", "listed"]
)
def test_no_tensor_has_tokens_times_entries_elements(backend):
    indexer, attended = inner_arguments(2500)
    inputs = divergence_forward.record(**indexer, **attended)
    grads = {f"grad_{name}": torch.empty_like(x) for name, x in indexer.items()}
    with LargestTensor() as largest:
        backend.forward(inputs, loss=torch.empty(2500))
        backend.backward(inputs, grad_loss=torch.ones(2500), **grads)
    assert 0 < largest.elements < 2500**2 / 4


@pytest.mark.slow
def test_it_compiles_and_decomposes():
    dense, _, inputs = case(torch.float32)
    torch.testing.assert_close(
        run(torch.compile(dense, fullgraph=True), inputs), run(dense, inputs)
    )

    def model(q, keys, offsets):
        return c128.indexer_loss(
            q, keys, q[..., 0], None, q, keys, q[..., 1], ratio=2, offsets=offsets
        )

    example, other = (
        (torch.randn(n, 2, 8), torch.randn(n, 8), offsets_of([5, n - 5], "cpu")) for n in (12, 30)
    )
    program = torch.export.export(
        Function(model), example, dynamic_shapes=(({0: Dim.DYNAMIC},) * 3,)
    )
    program = program.run_decompositions(c128.decompositions())
    assert "torch.ops.c128" not in str(program.graph)
    torch.testing.assert_close(program.module()(*other), model(*other))


def test_heads_that_are_split_over_ranks_are_refused():
    q = torch.zeros(1, 4, 2, 8)
    with pytest.raises(ValueError, match="head_mesh must be None with indices=None"):
        c128.indexer_loss(
            q, q[:, :, 0], q[..., 0], None, q, q[:, :, 0], q[..., 0], ratio=1, head_mesh=object()
        )


@pytest.mark.parametrize(("form", "lengths"), [("jagged", [22, 0, 9]), ("dense", [22, 22])])
def test_every_form_equals_the_packed_one(form, lengths):
    packed, constants, inputs = case(torch.float64, lengths=lengths, rows=sum(lengths))

    def wrap(name, x):
        ratio = RATIO if name in ("index_keys", "entries") else 1
        cuts = offsets_of([n // ratio for n in lengths], "cpu")
        x = x[: cuts[-1]]
        return nested_tensor_from_jagged(x, cuts) if form == "jagged" else x.unflatten(0, (2, -1))

    def ours(**leaves):
        wrapped = {
            name: wrap(name, x) for name, x in (leaves | constants).items() if name != "indices"
        }
        result = loss(None, **wrapped, indices=None)
        return result.values() if form == "jagged" else result.flatten()

    assert_same_bits(run(ours, inputs), run(packed, inputs))
