"""Decode attention equals its formula, wherever the keys lie and however they are stored."""

import pytest
import torch

from c128_inductor.kernels.common import pages
from tests.support.decode import Step
from tests.support.harness import assert_same_bits, deterministic

BF16, FP16, FP8 = torch.bfloat16, torch.float16, pages.FP8
MIXED = [(2700, 1), (0, 0), (126, 5), (0, 1), (700, 2), (31, 1)]


def step_on(target, sequences, stored=FP8, **fields):
    fields = {"heads": 8, "channels": 128, "pairs": 32, "window": 128} | fields
    return Step(sequences, stored, target.device, **fields)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "stored", "channels", "heads"),
    [(BF16, BF16, 128, 8), (BF16, FP8, 512, 64), (BF16, FP8, 128, 96), (FP16, FP8, 256, 3)],
    ids=str,
)
def test_steps_and_drafts_match_the_formula(target, dtype, stored, channels, heads, listed):
    sizes = {"channels": channels, "heads": heads, "listed": listed}
    step_on(target, MIXED, stored, dtype=dtype, **sizes).check(target.backend)


def test_a_step_may_have_more_tokens_than_a_card_has_processors(target):
    sequences = [(37 * i % 400, 1 + i % 3 // 2) for i in range(150)]
    step_on(target, [*sequences, (20_000, 1)]).check(target.backend)


def test_an_infinite_sink_takes_all_the_weight_of_a_long_context(target):
    step = step_on(target, [(5000, 1)])
    step.inputs["sink"][:] = torch.inf
    results = step.decode(target.backend)
    assert not results["out"].any()
    assert (results["lse"][0] == torch.inf).all()


def test_fp8_keys_may_be_huge(target):
    step = step_on(target, [(40, 1)])
    window, _ = step.rows_seen(*step.table[0, 1:].tolist())
    pages.write(step.pools[0], window, 1e6 * torch.randn(41, 128, device=target.device))
    step.check(target.backend)


def test_deterministic_results_do_not_depend_on_the_rest_of_the_batch(target):
    step = step_on(target, [(9000, 1), (5, 3), (30_000, 1)])
    with deterministic():
        alone, among = step.decode(target.backend, sequences=1), step.decode(target.backend)
    assert_same_bits(alone, {name: x[:1] for name, x in among.items()})
