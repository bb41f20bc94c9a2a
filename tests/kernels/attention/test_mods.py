"""The code generated from mods: as text, in Triton's interpreter, compiled, and on a GPU."""

import contextlib
from dataclasses import replace

import pytest
import torch
from expecttest import assert_expected_inline

import c128_inductor as c128
from c128_inductor.kernels.attention.jagged import tilelang
from c128_inductor.kernels.attention.mods import cuda, triton
from c128_inductor.kernels.attention.mods.captured import Captured
from c128_inductor.kernels.attention.shared.flash import launch
from tests.support import mods
from tests.support.builds import source_of, why_no_tilelang
from tests.support.functions import OF_INDICES, OF_SCORES
from tests.support.harness import deterministic, offsets_of, run
from tests.support.jagged import inputs_for, packed
from tests.support.targets import skip_backend
from tests.support.triton_harness import ARCHITECTURES, compiled_for

BF16 = torch.bfloat16
LENGTHS, KV_LENGTHS = [25, 0, 17, 5], [40, 9, 7, 0]


def program_of(**options):
    """The program and the layouts, with every floating tensor learned."""
    given = mods.record_of(torch.zeros(2, 4, 4), offsets=offsets_of([2], "cpu"), **options)
    learned = [x.is_floating_point() for x in given.captured]
    return given.mods, Captured(given.captured, learned).layouts()


def learned_gain():
    gains = torch.ones(4)
    return program_of(score_mod=lambda score, b, h, q_idx, kv_idx: score.tanh() * gains[h])


def test_the_triton_code_of_a_mod():
    assert_expected_inline(
        triton.source_of(*learned_gain()),
        """\
def evaluate(dot, log2_sum, scale, b, h, q_idx, kv_idx, arguments):
    n0 = (arguments[3] // 2 - 1).to(tl.int32)
    n1 = (arguments[4] // 2 - 1).to(tl.int32)
    x0 = dot * scale
    x1 = tanh(x0)
    x2 = h < tl.full([], 0, tl.int32)
    x3 = h + n0
    x4 = tl.where(x2, x3, h)
    x5 = n0 - tl.full([], 1, tl.int32)
    x6 = tl.minimum(x4, x5, tl.PropagateNan.ALL)
    x7 = tl.maximum(x6, tl.full([], 0, tl.int32), tl.PropagateNan.ALL)
    x8 = x7 * n1
    x9 = tl.load(arguments[0] + x8).to(tl.float32)
    x10 = x1 * x9
    x11 = tl.fma(x10, tl.full([], 1.4426950408889634, tl.float32), 0.0)
    x12 = x11 - log2_sum
    x13 = dot != tl.full([], float('-inf'), tl.float32)
    x14 = tl.exp2(x12)
    x15 = tl.where(x14 > 0, tl.minimum(x14, 1.0), 0.0)
    x16 = tl.where(x13, x15, tl.full([], 0.0, tl.float32))
    x17 = x1 * x1
    x18 = tl.full([], 1.0, tl.float32) - x17
    x19 = x9 * x18
    x20 = x16 * x19
    x21 = tl.full([], 0.0, tl.float32) < x16
    x22 = tl.where(x21, x20, tl.full([], 0.0, tl.float32))
    x23 = x16 * x1
    x24 = tl.where(x21, x23, tl.full([], 0.0, tl.float32))
    return x11, tl.full([], 1.0, tl.float32), x16, x22, (arguments[1], arguments[2], x7, x24)
""",
    )


def test_the_cuda_code_of_a_mod():
    source = cuda.code_of(*learned_gain(), "add").source
    assert_expected_inline(
        source[source.index("\n") : source.index("\n}\n")],
        """\

  const float x0 = dot * scale;
  const float x1 = mods::fast_tanh(x0);
  const bool x2 = h < int32_t(0);
  const int32_t x3 = mods::bits(h) + n0;
  const int32_t x4 = x2 ? x3 : h;
  const int32_t x5 = mods::bits(n0) - int32_t(1);
  const int32_t x6 = min(x4, x5);
  const int32_t x7 = max(x6, int32_t(0));
  const int32_t x8 = mods::bits(x7) * n1;
  const float x9 = mods::load<float>(tensor0, x8);
  const float x10 = x1 * x9;
  const float x11 = __fmul_rn(x10, 1.4426950408889634f);
  const float x12 = x11 - log2_sum;
  const bool x13 = dot != -INFINITY;
  const float x14 = exp2f(x12);
  const float x15 = __saturatef(x14);
  const float x16 = x13 ? x15 : 0.0f;
  const float x17 = x1 * x1;
  const float x18 = 1.0f - x17;
  const float x19 = x9 * x18;
  const float x20 = x16 * x19;
  const bool x21 = 0.0f < x16;
  const float x22 = x21 ? x20 : 0.0f;
  const float x23 = x16 * x1;
  const float x24 = x21 ? x23 : 0.0f;
  return {x11, 1.0f, x16, x22, x7, x24};""",
    )


@pytest.mark.parametrize("variant", mods.VARIANTS)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic])
def test_the_triton_kernels_match_the_formula(interpreter, monkeypatch, variant, mode):
    monkeypatch.setattr(launch, "configs_for", lambda *_: [{"ROWS": 32, "KEYS": 16}])
    inputs = inputs_for(50, 60, "cpu", BF16, heads=4, channels=(24, 12))
    inputs |= mods.captured_for(variant, 4, len(LENGTHS), "cpu", BF16)
    with mode():
        mods.check(LENGTHS, KV_LENGTHS, inputs, variant, window=(20, 3))


def test_the_triton_kernels_drop_what_the_torch_backend_drops(interpreter):
    def attend(**tensors):
        torch.manual_seed(0)
        return packed(LENGTHS, KV_LENGTHS, **tensors, dropout_p=0.3)

    inputs = inputs_for(50, 60, "cpu", torch.float32, heads=4)
    ours = run(attend, inputs)
    with c128.use_backend("torch"):
        torch.testing.assert_close(ours, run(attend, inputs))


def check_every_function(device, dtype, channels, tolerance):
    """Each head has a function. With one key in a sequence, its `lse` is the function's value."""
    rows, heads = 8, len(OF_SCORES) + len(OF_INDICES)
    i, j = torch.arange(-9, 15, 3, device=device), torch.arange(7, -9, -2, device=device).int()

    def value_of(score, w, i, j, h):
        values = [f(score, w.to(score.dtype)) for f in OF_SCORES.values()] + [
            f(i, j) for f in OF_INDICES.values()
        ]
        return sum(torch.where(h == number, x, 0) for number, x in enumerate(values))

    def ours(q, table):
        def score_mod(score, b, h, q_idx, kv_idx):
            return value_of(score, table[b, h], i[b], j[b], h)

        k, lengths = q.new_ones(rows, 1, channels), [1] * rows
        return packed(lengths, lengths, q, k, k, score_mod=score_mod)[1]

    def plain(q, table):
        h = torch.arange(heads, device=device)
        return value_of(q.double().sum(2) / channels**0.5, table, i[:, None], j[:, None], h).float()

    inputs = {"q": torch.randn(rows, heads, channels).to(device, dtype)}
    inputs["table"] = torch.randn(rows, heads).to(device)
    results, expected = run(ours, inputs), run(plain, inputs)
    torch.testing.assert_close(results.pop("q"), expected.pop("q"), rtol=2e-2, atol=tolerance)
    torch.testing.assert_close(results, expected, rtol=tolerance, atol=tolerance)


def test_every_function_is_right_in_the_interpreter(interpreter):
    check_every_function(interpreter, torch.float32, 16, 1e-5)


def test_every_function_is_right_in_triton(gpu):
    with c128.use_backend("triton"):
        check_every_function(gpu, torch.float32, 16, 1e-5)


@pytest.mark.slow
def test_every_function_is_right_in_cuda(fast_gpu):
    """The tolerance is that of the GPU's own `tanh`, 2 ** -11, through a few products."""
    with c128.use_backend("tilelang"):
        check_every_function(fast_gpu, BF16, 64, 4e-3)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_triton_compiles_a_mod_once_for_all_sizes_of_its_tensors(architecture):
    def attend(table, **tensors):
        return packed([9], [9], **tensors, **mods.t5(table), dropout_p=0.1, causal=True)

    with compiled_for(architecture) as launches:
        for shape in (16, 8), (17, 9):
            inputs = inputs_for(9, 9, "cpu", BF16, channels=64, sink=False)
            run(attend, inputs | {"table": torch.randn(shape)})
    assert len({x.key for x in launches}) == len(launches) / 2


def test_a_learned_mod_compiles_into_the_hopper_backward(request):
    if reason := why_no_tilelang():
        skip_backend(request.config, "tilelang", reason)
    q, table = torch.zeros(2, 4, 128, dtype=BF16), torch.zeros(16, 4, dtype=BF16)
    inputs = mods.record_of(q, offsets=offsets_of([2], "cpu"), **mods.t5(table))
    source = source_of(tilelang.backward_library(replace(inputs, needs_grad_captured=[True])))
    assert "mods::Total<mods::add>" in source and "tl::wgmma_rs" in source
