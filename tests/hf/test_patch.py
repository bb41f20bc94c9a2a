"""A patched transformers model, judged by the unpatched one on each sequence alone."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import c128_inductor as c128
from tests.support.harness import LargestTensor, assert_same_bits
from tests.support.hf_models import (
    CACHE,
    assert_close,
    documents,
    packed,
    padded,
    patched,
    tiny_model,
    transformers,
    with_gaps,
)
from tests.support.serving import HEAVY, SPARSE

LENGTHS = [400, 1, 37, 260]


def labelled(batch):
    """Left padding would otherwise be asked to predict a sequence's first token."""
    follows_a_token = F.pad(batch["attention_mask"], (1, -1)) & batch["attention_mask"]
    return batch | {"labels": batch["input_ids"].where(follows_a_token == 1, -100)}


def numbered_in_the_mask(texts):
    batch = packed(texts, return_position_ids=False, return_seq_idx=True)
    return batch | {"attention_mask": batch["seq_idx"] + 1, "seq_idx": None}


def packed_then_padded(texts):
    batch = packed(texts)
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    return {k: F.pad(x, (0, 9), value=-100 if k == "labels" else 0) for k, x in batch.items()}


FORMS = {
    "left": lambda texts: labelled(padded(texts, "left")),
    "right": lambda texts: labelled(padded(texts, "right")),
    "position_ids": packed,
    "cu_seq_lens_q": lambda x: packed(x, return_position_ids=False, return_flash_attn_kwargs=True),
    "seq_idx": lambda texts: packed(texts, return_position_ids=False, return_seq_idx=True),
    "numbered mask": numbered_in_the_mask,
    "packed and padded": packed_then_padded,
}


def gradients(model):
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def alone(model, texts):
    logits = [model(text[None], use_cache=False).logits[0] for text in texts]
    targets = torch.cat([text[1:] for text in texts])
    loss = F.cross_entropy(torch.cat([x[:-1] for x in logits]), targets)
    loss.backward()
    return torch.cat(logits), loss, gradients(model)


def together(model, batch, forward=None):
    output = (model if forward is None else forward)(**batch)
    output.loss.backward()
    return output.logits[batch["input_ids"] != 0], output.loss, gradients(model)


@pytest.mark.parametrize("form", FORMS)
def test_logits_loss_and_gradients_equal_those_of_each_sequence_alone(device, form):
    model, texts = tiny_model(device).train(), documents(LENGTHS, device)
    assert_close(together(patched(model), FORMS[form](texts)), alone(model, texts))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_nothing(reentrant):
    model, texts = tiny_model().train(), documents([140, 30])
    ours = patched(model)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(together(ours, packed(texts)), alone(model, texts))


def test_the_bare_model_takes_positional_arguments_and_embeddings():
    model, batch = tiny_model().model, padded(documents([140, 30]), "right")
    ours, expected = patched(model), model(batch["input_ids"][1:, :30])[0]
    assert_close(ours(*batch.values())[0][1:, :30], expected)
    assert_close(
        ours.forward(inputs_embeds=ours.embed_tokens(batch["input_ids"]))[0][1:, :30], expected
    )


def test_no_tensor_grows_with_the_square_of_the_tokens():
    model, batch = patched(tiny_model()), padded(documents([6000]), "left")
    with torch.no_grad(), LargestTensor() as largest:
        model(**batch, use_cache=False)
    assert largest.elements < 6000**2 / 2


@pytest.mark.parametrize("form", ["left", "position_ids", "cu_seq_lens_q"])
def test_the_patch_adds_no_graph_break(form):
    model = tiny_model(layer_types=[SPARSE]).train()
    ours, counter = patched(model), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ours, backend=counter, fullgraph=True)
    for lengths in [70, 30], [1, 99] if form != "left" else [9, 70]:
        texts = documents(lengths)
        batch = {k: x for k, x in FORMS[form](texts).items() if torch.is_tensor(x)}
        assert_close(together(ours, batch, compiled), alone(model, texts))
    assert counter.frame_count == 1


def test_weights_keys_and_other_models_are_untouched_and_unpatch_restores_all(tmp_path):
    model, other, ids = tiny_model(), tiny_model(), documents([150])[0][None]
    before, others = model(ids).logits, other(ids).logits
    parameters, state = [*model.parameters()], {*vars(model), *vars(model.model)}
    model.save_pretrained(tmp_path / "before")

    assert c128.hf.patch(c128.hf.patch(model)) is model
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    assert [*model.state_dict()] == [*other.state_dict()]
    assert_same_bits(other(ids).logits, others)
    model.save_pretrained(tmp_path / "after")
    for file in (tmp_path / "before").iterdir():
        assert file.read_bytes() == (tmp_path / "after" / file.name).read_bytes()

    assert c128.hf.unpatch(c128.hf.unpatch(model)) is model
    assert (str(model), {*vars(model), *vars(model.model)}) == (str(other), state)
    assert_same_bits(model(ids).logits, before)


def test_a_copy_or_a_pickle_of_a_patched_model_stands_alone():
    model, batch, file = patched(tiny_model()), packed(documents([140, 30])), io.BytesIO()
    expected = model(**batch).logits
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    c128.hf.unpatch(model).model.embed_tokens.reset_parameters()
    for duplicate in copies:
        assert_same_bits(duplicate(**batch).logits, expected)


@pytest.mark.parametrize("patch_first", [True, False])
def test_lora_adapters_train_and_generate(patch_first):
    peft = pytest.importorskip("peft")
    targets = ["q_a_proj", "q_b_proj", "kv_proj", "o_b_proj"]
    lora = peft.LoraConfig("CAUSAL_LM", r=2, target_modules=targets, init_lora_weights=False)
    base, texts = tiny_model().train(), documents([140, 30])
    model = peft.get_peft_model(copy.deepcopy(base), lora)
    ours = peft.get_peft_model(patched(base), lora) if patch_first else patched(model)
    ours.load_state_dict(model.state_dict())
    assert_close(together(ours, packed(texts)), alone(model, texts))
    theirs, ours = (x.generate(input_ids=texts[0][None], max_new_tokens=3) for x in (model, ours))
    assert_same_bits(ours, theirs)


class Int8Linear(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.register_buffer("scale", linear.weight.detach().abs().max() / 127)
        self.codes = torch.nn.Parameter((linear.weight / self.scale).round().char(), False)

    def forward(self, x):
        return F.linear(x, self.codes * self.scale)


def test_quantised_linears_are_called():
    model, ids = tiny_model(), documents([140])[0][None]
    for layer in model.model.layers:
        for name in "q_a_proj", "q_b_proj", "kv_proj", "o_b_proj":
            setattr(layer.self_attn, name, Int8Linear(getattr(layer.self_attn, name)))
    ours = patched(model)
    assert_close(ours(ids).logits, model(ids).logits)
    assert_same_bits(ours.generate(ids, max_new_tokens=3), model.generate(ids, max_new_tokens=3))


def test_a_model_that_accelerate_offloads_can_be_patched(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, texts = tiny_model(), documents([140, 30])
    ours = accelerate.disk_offload(copy.deepcopy(model), tmp_path, torch.device("cpu"))
    c128.hf.patch(ours)
    with torch.no_grad():
        assert_close(ours(**packed(texts)).logits[0, 140:], model(texts[1][None]).logits[0])
    expected = model.generate(texts[0][None], max_new_tokens=3)
    assert_same_bits(ours.generate(texts[0][None], max_new_tokens=3), expected)
    assert_same_bits(c128.hf.unpatch(ours).generate(texts[0][None], max_new_tokens=3), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output_attentions": True}, "no output_attentions"),
        ({"attention_mask": torch.zeros(1, 1, 4, 4)}, "no custom 4-D attention_mask"),
        ({"attention_mask": torch.tensor([[-1e9, 0, 0, 0]])}, "not be negative or additive"),
        ({"attention_mask": torch.ones(1, 3)}, r"attention_mask must have shape \[1, 4\]"),
        ({"position_ids": torch.arange(3)[None]}, "position_ids must have 4 columns, got 3"),
        ({"cu_seq_lens_q": torch.tensor([0, 5])}, "cu_seq_lens_q must end within"),
    ],
)
def test_a_call_that_cannot_be_served_is_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        patched(tiny_model(layer_types=[HEAVY]))(torch.ones(1, 4, dtype=torch.long), **arguments)


def test_a_model_that_cannot_be_served_is_refused_and_left_alone():
    with pytest.raises(ValueError, match=r"attention_dropout must be 0, got 0\.1"):
        c128.hf.patch(tiny_model(attention_dropout=0.1))
    with pytest.raises(TypeError, match="uses the attention interface, got Linear"):
        c128.hf.patch(torch.nn.Linear(1, 1))
    model = tiny_model()
    model.model.layers[1].self_attn.compressor.indexer.gate = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match=r"unknown: it has compressor\.indexer\.gate"):
        c128.hf.patch(model)
    assert "Patched" not in str(model)


def test_trainer_trains_on_packed_documents_as_on_each_alone(tmp_path):
    pytest.importorskip("accelerate")
    model, texts = tiny_model().train(), documents([140, 30])
    ours = patched(model)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, optim="sgd", learning_rate=0.1, max_grad_norm=0, use_cpu=True
    )
    dataset = [{"input_ids": text.tolist()} for text in texts]
    transformers.Trainer(
        ours, arguments, transformers.DataCollatorWithFlattening(), dataset
    ).train()
    alone(model, texts)
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert_close(ours.state_dict(), model.state_dict())


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("bounds", [[1, 4, 9], [0, 6, 4, 9], [0, 4, 10], [0, -5, 9]], ids=str)
def test_wrong_values_in_cu_seq_lens_q_are_named(bounds, masked):
    ids = documents([9])[0][None]
    mask = {"attention_mask": torch.ones_like(ids)} if masked else {}
    with pytest.raises(ValueError, match=r"^cu_seq_lens_q must"):
        patched(tiny_model())(ids, cu_seq_lens_q=torch.tensor(bounds), **mask)


@pytest.mark.parametrize("positions", [None, "of tokens", "of columns"])
def test_padding_inside_a_sequence_is_passed_over(positions):
    model, texts = tiny_model().train(), documents([150, 1, 37])
    ours, batch = patched(model), with_gaps(texts, 170)
    is_token = batch["attention_mask"] == 1
    if positions:
        counted = is_token if positions == "of tokens" else torch.ones_like(is_token)
        batch["position_ids"] = counted.cumsum(1) - 1
    results = ours(**batch).logits[is_token], torch.cat([model(x[None]).logits[0] for x in texts])
    for logits in results:
        logits.sin().mean().backward()
    assert_close((results[0], gradients(ours)), (results[1], gradients(model)))


@pytest.mark.parametrize("mark", ["position_ids", "attention_mask", "cu_seq_lens_q"])
def test_padding_between_documents_does_not_join_them(mark):
    model, ids = tiny_model(layer_types=[HEAVY]), documents([8])[0][None]
    marks = {
        "position_ids": torch.tensor([[0, 1, 2, 0, 0, 0, 1, 2]]),
        "attention_mask": torch.tensor([[1, 1, 1, 0, 0, 2, 2, 2]]),
        "cu_seq_lens_q": torch.tensor([0, 3, 8]),
    }
    batch = {"attention_mask": marks["attention_mask"] > 0, mark: marks[mark]}
    assert_close(patched(model)(ids, **batch).logits[:, 5:], model(ids[:, 5:]).logits)


@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_the_projections_get_the_shapes_that_they_get_unpatched(use_cache):
    def shapes(model):
        seen = []
        for name, module in model.named_modules():
            if "self_attn" in name and isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(lambda _, x, n=name: seen.append((n, x[0].shape)))
        model(**batch, use_cache=use_cache)
        return sorted(seen)

    model, batch = tiny_model(), padded(documents([10, 7]), "left")
    assert shapes(patched(model)) == shapes(model)


def test_each_row_can_have_its_own_adapter():
    peft = pytest.importorskip("peft")
    targets = ["q_a_proj", "q_b_proj", "kv_proj", "o_b_proj"]
    lora = peft.LoraConfig("CAUSAL_LM", r=2, target_modules=targets, init_lora_weights=False)
    model, ids = peft.get_peft_model(tiny_model(), lora), torch.stack(documents([10, 10]))
    model.add_adapter("other", copy.deepcopy(lora))
    ours, call = patched(model.eval()), {"input_ids": ids, "adapter_names": ["other", "default"]}
    assert_close(ours(**call).logits, model(**call).logits)
    assert_same_bits(*(x.generate(**call, max_new_tokens=3) for x in (ours, model)))


def test_an_activated_adapter_starts_at_its_tokens():
    peft = pytest.importorskip("peft")
    options = {"init_lora_weights": False, "alora_invocation_tokens": [7, 8]}
    lora = peft.LoraConfig("CAUSAL_LM", r=2, target_modules=["q_a_proj", "kv_proj"], **options)
    model, ids = peft.get_peft_model(tiny_model(), lora).eval(), torch.stack(documents([10, 10]))
    ids[0, 3:5] = ids[1, 6:8] = torch.tensor([7, 8])
    assert_close(patched(model)(input_ids=ids).logits, model(input_ids=ids).logits)


def test_prompt_tuning_takes_left_padding_and_prefix_tuning_is_refused_by_name():
    peft = pytest.importorskip("peft")
    tuning = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
    model, texts = tiny_model(layer_types=[SPARSE]), documents([12, 7])
    tuned = peft.get_peft_model(copy.deepcopy(model), peft.PromptTuningConfig(**tuning))
    ours, batch, alone = patched(tuned), padded(texts, "left"), padded(texts[1:], "left")
    assert_close(ours(**batch).logits[1, -7:], tuned(**alone).logits[0, -7:])
    tokens = ours.generate(**batch, max_new_tokens=4)
    assert_same_bits(tokens[1, 5:], tuned.generate(**alone, max_new_tokens=4)[0])
    with pytest.raises(ValueError, match="prefix tuning"):
        peft.get_peft_model(patched(model), peft.PrefixTuningConfig(**tuning))(**batch)


@pytest.mark.parametrize("rope_type", ["linear", "dynamic"])
@torch.no_grad()
def test_other_types_of_rope_equal_the_unpatched_models(rope_type):
    rope = {"rope_type": rope_type, "factor": 4.0, "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    both = {"main": rope, "compress": rope.copy()}
    model = tiny_model(rope_parameters=both, max_position_embeddings=64)
    ours, ids = patched(model), documents([150])[0][None]
    assert_close(ours(ids, use_cache=False).logits, model(ids, use_cache=False).logits)
    caches = [x(ids[:, :40])[CACHE] for x in (ours, model)]
    for piece in ids[:, 40:].split([101, 1, 1, 7], dim=1):
        pairs = zip((ours, model), caches, strict=True)
        assert_close(*(x(piece, **{CACHE: cache}).logits for x, cache in pairs))


def test_an_indexer_whose_heads_are_sharded_is_refused_by_name():
    model = patched(tiny_model(layer_types=[SPARSE]))
    indexer = model.model.layers[0].self_attn.compressor.indexer
    for linear in indexer.q_b_proj, indexer.scorer.weights_proj:
        linear.weight = torch.nn.Parameter(linear.weight.chunk(2)[0])
    with pytest.raises(ValueError, match="expert-parallel plan"):
        model(documents([8])[0][None])


@pytest.mark.slow
def test_checkpointed_layers_compile_whole():
    model, texts = tiny_model(layer_types=[SPARSE]).train(), documents([40, 30])
    ours = patched(model)
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in ours.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    assert_close(together(ours, packed(texts)), alone(model, texts))


def test_quantize_keys_reaches_every_layer_until_the_model_is_patched_again():
    model, ids = tiny_model(), documents([140])[0][None]
    plain = model(ids).logits
    c128.hf.patch(model, quantize_keys=True)
    assert all(layer.self_attn.config.quantize_keys for layer in model.model.layers)
    rounded = model(ids, use_cache=False).logits
    assert not torch.allclose(rounded, plain, rtol=1e-3, atol=1e-3)
    with torch.no_grad():
        cache = getattr(model(ids[:, :-1], use_cache=True), CACHE)
        assert_close(model(ids[:, -1:], **{CACHE: cache}).logits, rounded[:, -1:])
    assert_close(c128.hf.patch(model)(ids).logits, plain)
