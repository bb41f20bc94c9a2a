"""`patch(model, train_indexer=True)`, judged by each layer's own loss on the same inputs."""

import copy

import pytest
import torch

import c128_inductor as c128
from tests.support.harness import offsets_of
from tests.support.hf_models import (
    assert_close,
    documents,
    packed,
    patched,
    tiny_model,
    transformers,
)
from tests.support.serving import HEAVY, SPARSE


def gradients(model):
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def expected_loss(model, texts):
    """The loss of a plainly patched model, plus each sparse layer's mean."""
    inputs, offsets = {}, offsets_of([*map(len, texts)], "cpu")
    layers = [x for x in model.model.layers if x.self_attn.layer_type == SPARSE]
    for layer in layers:
        layer.input_layernorm.register_forward_hook(lambda norm, _, x: inputs.update({norm: x[0]}))
    loss = model(**packed(texts)).loss
    for layer in layers:
        call = layer.self_attn, inputs[layer.input_layernorm], offsets
        loss = loss + c128.nn.CompressedAttention.forward(*call, return_indexer_loss=True)[1].mean()
    return loss


def pair(layer_types=(SPARSE, HEAVY, SPARSE)):
    model = tiny_model(layer_types=layer_types).train()
    return c128.hf.patch(copy.deepcopy(model), train_indexer=True), patched(model)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_loss_and_the_gradients_gain_the_indexers(reentrant):
    (ours, plain), texts = pair(), documents([60, 30])
    if reentrant is not None:
        ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    losses = ours(**packed(texts)).loss, expected_loss(plain, texts)
    (3 * sum(losses)).backward()
    assert_close((losses[0], gradients(ours)), (losses[1], gradients(plain)))
    assert all(x.grad.any() for name, x in ours.named_parameters() if "indexer" in name)


def test_attention_runs_once_and_evaluation_has_the_same_loss():
    (ours, _), ids = pair([SPARSE]), documents([60])[0][None]
    with torch.profiler.profile() as profile:
        loss = ours(ids, labels=ids, return_dict=False)[0]
    assert [event.name for event in profile.events()].count("c128::attention_forward") == 1
    with torch.no_grad():
        assert_close(ours.eval()(ids, labels=ids).loss, loss)
        assert c128.hf.unpatch(ours)(ids, labels=ids).loss < loss
    assert type(ours.model.layers[0]).__module__.startswith("transformers")


def test_trainer_weighs_accumulated_batches_as_it_does_the_models_own_loss(tmp_path):
    pytest.importorskip("accelerate")
    (ours, plain), texts = pair([SPARSE]), documents([60, 30])
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, optim="sgd", learning_rate=1, max_grad_norm=0, **options
    )
    dataset = [{"input_ids": text.tolist()} for text in texts]
    transformers.Trainer(
        ours, arguments, transformers.DataCollatorWithFlattening(), dataset
    ).train()
    sum(expected_loss(plain, [text]) * (len(text) - 1) / 88 for text in texts).backward()
    torch.optim.SGD(plain.parameters(), 1).step()
    assert_close(ours.state_dict(), plain.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("what", ["model", "layers"])
def test_it_compiles_whole_with_checkpointing(what):
    (ours, plain), texts = pair([SPARSE]), documents([60, 30])
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    for module in [ours] if what == "model" else ours.model.layers:
        module.compile(fullgraph=True, backend="aot_eager")
    (ours(**packed(texts)).loss + expected_loss(plain, texts)).backward()
    assert_close(gradients(ours), gradients(plain))


def test_a_frozen_indexer_is_thawed_and_a_model_without_a_loss_is_refused():
    model = tiny_model(layer_types=[SPARSE]).requires_grad_(False)
    with pytest.raises(ValueError, match="train_indexer needs a model that has a loss"):
        c128.hf.patch(model.model, train_indexer=True)
    with pytest.raises(ValueError, match="train_indexer needs a DeepSeek-V4 model"):
        c128.hf.patch(torch.nn.Linear(1, 1), train_indexer=True)
    with pytest.raises(TypeError, match="cache_dtype must be None"):
        c128.hf.patch(model, cache_dtype=torch.int8)
    c128.hf.patch(model, train_indexer=True)
    assert all(x.requires_grad == ("indexer" in name) for name, x in model.named_parameters())


def test_a_training_call_without_labels_warns_once_and_a_custom_loss_function_trains(recwarn):
    (ours, _), ids = pair([SPARSE]), documents([30])[0][None]
    with torch.no_grad():
        ours(ids)
    ours.loss_function = lambda logits, *_, **__: logits.square().mean()
    ours(ids, labels=ids).loss.backward()
    assert all(x.grad.any() for name, x in ours.named_parameters() if "indexer" in name)
    for count in 0, 1, 1:
        assert sum("has no labels" in str(x.message) for x in recwarn) == count
        ours(ids)
