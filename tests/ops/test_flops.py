"""`FlopCounterMode` around the ops."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import c128_inductor as c128
from c128_inductor._ops.registry import KERNEL_OPS
from tests.support import reference
from tests.support.decode import Step
from tests.support.harness import offsets_of, python, random_indices
from tests.support.paged import HEAVY, LAUNCHERS

LENGTHS, ROWS, HEADS, CHANNELS, RATIO, WINDOW = [21, 0, 3, 10], 36, 2, 8, 4, 5
PRODUCT = 2 * HEADS * CHANNELS  # of a token and a key


def counts(work):
    with FlopCounterMode(display=False) as counter:
        work()
    found = counter.get_flop_counts()["Global"].items()
    return {op.__name__: flops for op, flops in found if str(op).startswith("c128")}


def train(indices):
    """Every differentiable op and the selection, on the device of `indices`."""
    shapes = (ROWS, HEADS, CHANNELS), (ROWS, CHANNELS), (ROWS, HEADS), (RATIO, CHANNELS)
    q, kv, weights, ape = (
        torch.randn(x, device=indices.device, requires_grad=True) for x in shapes
    )
    offsets = offsets_of(LENGTHS, indices.device)
    batch = {"offsets": offsets, "ratio": RATIO}
    entries = c128.compress(kv, kv, ape, offsets=offsets)
    c128.index_topk(q, entries, weights, 2, **batch)
    out, lse = c128.compressed_attention(q, kv, entries, window=WINDOW, return_lse=True, **batch)
    loss = c128.indexer_loss(q, entries, weights, indices, q, entries, lse, **batch)
    out = c128.jagged_attention(out, q, q, offsets=offsets, causal=True, window=WINDOW)
    (out.sum() + loss.sum()).backward()


def exact_counts(indices):
    lists = indices[: sum(LENGTHS)].split(LENGTHS)
    windows = sum(min(t + 1, WINDOW) for length in LENGTHS for t in range(length))
    visible = sum(int(reference.visible(n, RATIO, None, "cpu").sum()) for n in LENGTHS)
    listed = sum(int(reference.visible(len(x), RATIO, x, "cpu").sum()) for x in lists)
    pooling = 2 * sum(length // RATIO for length in LENGTHS) * RATIO * CHANNELS
    return {
        "compress_forward": pooling,
        "compress_backward": 3 * pooling,
        "topk": PRODUCT * visible,
        "attention_forward": 2 * PRODUCT * (windows + visible),
        "attention_backward": 5 * PRODUCT * (windows + visible),
        "scores_forward": PRODUCT * listed,
        "scores_backward": 3 * PRODUCT * listed,
        "target": PRODUCT * listed,
        "jagged_forward": 2 * PRODUCT * windows,
        "jagged_backward": 5 * PRODUCT * windows,
    }


def test_on_the_cpu_each_op_counts_the_keys_that_its_tokens_see():
    indices = random_indices(ROWS, 3, "cpu", most=6)
    assert counts(lambda: train(indices)) == exact_counts(indices)


@pytest.mark.filterwarnings("ignore:c128")
def test_lengths_that_the_host_cannot_read_give_an_upper_bound(device):
    indices = random_indices(ROWS, 3, "cpu", most=6)
    if device == "cpu":
        with FakeTensorMode() as mode:
            bounds = counts(lambda: train(mode.from_tensor(indices)))
    else:
        bounds = counts(lambda: train(indices.to(device)))
    for name, exact in exact_counts(indices).items():
        assert exact <= bounds[name] <= 8 * exact, name


def test_unmasked_attention_counts_as_pytorchs_own_does():
    q = torch.randn(3, 10, HEADS, CHANNELS)
    with FlopCounterMode(display=False) as theirs, sdpa_kernel(SDPBackend.MATH):
        F.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3)
    ours = counts(lambda: c128.jagged_attention(q, q, q))
    assert ours == {"jagged_forward": theirs.get_total_flops()}


def test_a_decode_counts_its_windows_and_entries():
    step = Step([(40, 1), (2, 2)], torch.bfloat16, window=9, heads=HEADS, channels=CHANNELS)
    keys = (9 + 10) + (3 + 0) + (4 + 1)
    assert counts(lambda: step.decode("torch")) == {"decode": 2 * PRODUCT * keys}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_paged_compressor_counts_the_groups_that_close(launcher):
    rows, plans = HEAVY.mixed_call(launcher, "cpu")
    kv_buffer, kv_input, ape = HEAVY.random_state(rows, "cpu", torch.float32)
    closed = int(LAUNCHERS[launcher](kv_buffer.clone(), kv_input, ape, *plans).any(1).sum())
    found = counts(lambda: LAUNCHERS[launcher](kv_buffer, kv_input, ape, *plans))
    assert closed and found == {f"paged_{launcher}": 2 * closed * ape.numel()}


def test_only_the_planners_declare_no_count():
    assert {op.kernel.name for op in KERNEL_OPS if not op.count_flops} == {"plan", "chunks"}


@pytest.mark.parametrize("order", [1, -1], ids=["ours first", "the counter first"])
def test_the_order_of_the_imports_does_not_matter(order):
    imports = ["import c128_inductor", "from torch.utils.flop_counter import flop_registry"][
        ::order
    ]
    script = "\n".join(["import torch", *imports, "print(torch.ops.c128.decode in flop_registry)"])
    assert python("-c", script).stdout == "True\n"
