"""Real weights on real text: a batch gives what eager attention gives on each text alone."""

import copy
import re

import pytest
import torch

from tests.support.accuracy import assert_accurate
from tests.support.harness import ROOT, python
from tests.support.hf_models import padded
from tests.support.hf_ordinary import batch_of, each_alone, transformers

hf = pytest.importorskip("c128_inductor.hf")

pytestmark = pytest.mark.slow

TEXTS = [
    "The river rose over its banks after three days of rain, and the town had to move uphill.",
    "Thank you",
    "A ragged batch holds texts of many lengths.",
    "Monday, Tuesday, Wednesday,",
]


def load(kind, name, prefix=""):
    """The model with eager attention and with ours, and the texts' tokens."""
    try:
        eager, ours = (
            kind.from_pretrained(name, attn_implementation=implementation, dtype=torch.float32)
            for implementation in ("eager", "c128")
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip("the model hub is unreachable")
    return eager, ours, [torch.tensor(tokenizer(prefix + text).input_ids) for text in TEXTS]


@torch.no_grad()
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_every_form_of_batch_is_as_accurate_as_each_text_alone(name):
    eager, ours, texts = load(transformers.AutoModel, name)
    plain, exact = ({"out": each_alone(x, texts)} for x in (eager, copy.deepcopy(eager).double()))
    for form in "left", "right", "gaps", "position_ids", "cu_seq_lens", "packed and padded":
        batch, is_token = batch_of(texts, form)
        assert_accurate({"out": ours(**batch).last_hidden_state[is_token]}, plain, exact)


@pytest.mark.parametrize(
    ("kind", "name", "prefix", "side"),
    [
        ("CausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", "", "left"),
        ("Seq2SeqLM", "google-t5/t5-small", "translate English to German: ", "right"),
    ],
)
def test_a_batch_generates_the_words_of_each_text_alone(kind, name, prefix, side):
    eager, ours, texts = load(getattr(transformers, f"AutoModelFor{kind}"), name, prefix)
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
    expected = torch.cat([eager.generate(text[None], **options)[:, -6:] for text in texts])
    for cache in "dynamic", "static":
        tokens = ours.generate(**padded(texts, side), **options, cache_implementation=cache)
        assert torch.equal(tokens[:, -6:], expected)


def test_t5_has_the_loss_and_the_gradients_of_each_pair_alone():
    eager, ours, texts = load(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small")
    targets = texts[::-1]
    labels = padded(targets, "right")["input_ids"]

    def results(model, loss):
        loss.backward()
        tables = [x.grad for name, x in model.named_parameters() if "relative" in name]
        return {"tables": torch.cat(tables), "embeddings": model.shared.weight.grad}

    def alone(model):
        pairs = zip(texts, targets, strict=True)
        total = sum(len(y) * model(x[None], labels=y[None]).loss for x, y in pairs)
        return results(model, total / labels.count_nonzero())

    exact = alone(copy.deepcopy(eager).double())
    loss = hf.patch(ours)(**padded(texts, "right"), labels=labels.where(labels != 0, -100)).loss
    assert_accurate(results(ours, loss), alone(eager), exact, each_row=False)


def test_the_sentence_encoder_example_learns_in_one_graph_and_saves(tmp_path):
    process = python(ROOT / "examples" / "sentence_encoder.py", "--steps=12", "--save", tmp_path)
    if "cannot load" in process.stderr:
        pytest.skip("the model hub is unreachable")
    assert process.returncode == 0, process.stderr
    before, after = re.search(r"^loss +(\S+) -> (\S+)", process.stdout, re.M).groups()
    assert float(after) < 0.9 * float(before)
    assert (tmp_path / "model.safetensors").exists()
