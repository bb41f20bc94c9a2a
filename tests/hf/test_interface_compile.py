"""`attn_implementation="c128"` compiles into one graph, and exports."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import c128_inductor as c128
from c128_inductor.hf._interface import attention, make_mask
from tests.support.harness import offsets_of
from tests.support.hf_models import assert_close, documents, padded
from tests.support.hf_ordinary import LENGTHS, batch_of, each_alone, eager_and_ours, with_gradients

slow = pytest.mark.slow


def assert_trains_like_each_alone(eager, ours, compiled, lengths, form, **options):
    texts = documents(lengths)
    batch, is_token = batch_of(texts, form)
    actual = with_gradients(ours, compiled(**batch, **options).logits[is_token])
    assert_close(actual, with_gradients(eager, each_alone(eager, texts)))


@pytest.mark.parametrize(
    ("name", "form", "use_cache"),
    [
        pytest.param("gemma2", "position_ids", False, marks=slow),
        ("qwen3", "packed and padded", False),
        pytest.param("qwen3", "position_ids", True, marks=slow),
        pytest.param("gpt_oss", "cu_seq_lens", False, marks=slow),
        pytest.param("deepseek_v3", "left", True, marks=slow),
        pytest.param("modernbert", "position_ids", False, marks=slow),
        pytest.param("bert", "right", False, marks=slow),
        pytest.param("llama4_text", "packed and padded", False, marks=slow),
        pytest.param("llama4_text", "cu_seq_lens", True, marks=slow),
    ],
)
def test_one_graph_serves_every_batch_of_a_form(name, form, use_cache):
    eager, ours = eager_and_ours(name)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths, stance in (LENGTHS, "default"), ((3, 2, 19, 8, 11), "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_trains_like_each_alone(eager, ours, compiled, lengths, form, use_cache=use_cache)


@slow
@pytest.mark.parametrize("form", ["position_ids", "left"])
def test_inductor_compiles_a_training_step(form):
    eager, ours = eager_and_ours("gemma2")
    compiled = torch.compile(ours, fullgraph=True)
    assert_trains_like_each_alone(eager, ours, compiled, LENGTHS, form, use_cache=False)


@slow
@pytest.mark.parametrize("form", ["position_ids", "cu_seq_lens", "packed and padded"])
@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_a_checkpointed_model_compiles_into_one_graph(name, form):
    """Beside the `kernels` package, models with RoPE do not, whatever their attention."""
    eager, ours = eager_and_ours(name)
    ours.train().gradient_checkpointing_enable()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_trains_like_each_alone(eager, ours, compiled, LENGTHS, form, use_cache=False)


def test_a_mask_passes_through_a_compiled_checkpoint_by_position_or_by_name():
    mask, q = make_mask(1, 5, 5), torch.randn(1, 2, 5, 8, requires_grad=True)

    def layer(q, attention_mask):
        return attention(None, q, q, q, attention_mask)[0]

    @torch.compile(fullgraph=True, backend="eager")
    def twice(q):
        first = checkpoint(layer, q, mask, use_reentrant=False)
        return first + checkpoint(layer, q, attention_mask=mask, use_reentrant=False)

    assert_close(twice(q), 2 * layer(q, mask))


@slow
def test_one_graph_serves_packed_batches_that_are_marked_ragged():
    eager, ours = eager_and_ours("bert")

    @torch.compile(fullgraph=True, backend="aot_eager")
    def logits(ids, offsets):
        positions = c128.positions(offsets, ids.shape[0]).long()
        return ours(ids[None], position_ids=positions[None], cu_seq_lens_q=offsets).logits[0]

    for lengths, stance in (LENGTHS, "default"), ((1,), "fail_on_recompile"):
        texts = documents(lengths)
        ids, offsets = torch.cat(texts), offsets_of(lengths, "cpu")
        c128.mark_ragged(ids, offsets)
        with torch.compiler.set_stance(stance):
            assert_close(logits(ids, offsets), each_alone(eager, texts))


def test_layers_that_are_compiled_one_by_one_share_a_graph():
    eager, ours = eager_and_ours("qwen3")
    counter = CompileCounterWithBackend("eager")
    for layer in ours.model.layers:
        layer.compile(fullgraph=True, backend=counter)
    for _ in range(2):
        assert_trains_like_each_alone(eager, ours, ours, LENGTHS, "position_ids", use_cache=False)
    assert counter.frame_count == 1


@slow
def test_an_encoder_decoder_compiles_into_one_graph():
    eager, ours = eager_and_ours("t5")
    batch = padded(documents(LENGTHS), "right") | {"decoder_input_ids": torch.randint(50, (4, 7))}
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    actual = with_gradients(ours, compiled(**batch, use_cache=False).logits)
    assert_close(actual, with_gradients(eager, eager(**batch).logits))


@slow
def test_one_graph_decodes_every_token_from_a_static_cache():
    eager, ours = eager_and_ours("qwen3")
    counter = CompileCounterWithBackend("aot_eager")
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend=counter)
    batch = padded(documents((9, 2)), "left") | {"max_new_tokens": 8, "do_sample": False}
    tokens = ours.generate(**batch, cache_implementation="static", disable_compile=True)
    assert torch.equal(tokens, eager.generate(**batch))
    assert counter.frame_count == 2  # the other is the prompt's


@slow
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("name", "form"), [("gemma2", "position_ids"), ("bert", "right")])
def test_an_exported_model_is_saved_and_serves_other_batches(name, form, strict):
    eager, ours = eager_and_ours(name)
    batch, _ = batch_of(documents(LENGTHS), form)
    fixed, auto = {"use_cache": False, "return_dict": False}, torch.export.Dim.AUTO

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = ours

        def forward(self, batch):
            return self.model(**batch, **fixed)[0]

    shapes = (dict.fromkeys(batch, (auto, auto)),)
    program = torch.export.export(Logits(), (batch,), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    texts = documents((3, 30, 8))
    batch, is_token = batch_of(texts, form)
    assert_close(torch.export.load(file).module()(batch)[is_token], each_alone(eager, texts))
