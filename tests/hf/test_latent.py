"""A patched DeepSeek-V3.2 or GLM-5, judged by the unpatched one on each sequence alone."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import c128_inductor as c128
from tests.support.harness import LargestTensor, assert_same_bits
from tests.support.hf_models import (
    CACHE,
    VOCABULARY,
    assert_close,
    documents,
    func_gradients,
    packed,
    padded,
    patched,
    transformers,
    with_gaps,
)

per_head = pytest.importorskip("c128_inductor.hf._per_head").per_head

KINDS = ["DeepseekV32", "GlmMoeDsa"]
LENGTHS = [21, 2, 12]
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 3,
    "mlp_layer_types": ["dense"] * 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "index_n_heads": 32,
    "index_head_dim": 16,
    "index_topk": 6,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "attn_implementation": "eager",
}


def latent_model(kind="GlmMoeDsa", **fields):
    shared = {"indexer_types": ["full", "shared", "full"]} if kind == "GlmMoeDsa" else {}
    config = getattr(transformers, f"{kind}Config")(**SIZES | shared | fields)
    return getattr(transformers, f"{kind}ForCausalLM")(config).eval()


def gradients(model):
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_trains_alike(ours, plain, batch, texts):
    logits = ours(**{k: x for k, x in batch.items() if k != "labels"}).logits
    logits = logits[batch["input_ids"] != 0]
    expected = torch.cat([plain(text[None]).logits[0] for text in texts])
    for x in logits, expected:
        F.cross_entropy(x, torch.cat(texts)).backward()
    assert_close((logits, gradients(ours)), (expected, gradients(plain)))


def gapped(texts):
    batch = with_gaps(texts, 30)
    return batch | {"position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)}


BATCHES = {
    "left": lambda texts: padded(texts, "left"),
    "right": lambda texts: padded(texts, "right"),
    "gaps": gapped,
    "packed": packed,
    "cu_seq_lens": lambda x: packed(x, return_flash_attn_kwargs=True, return_position_ids=False),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", BATCHES)
def test_logits_and_gradients_are_those_of_each_sequence_alone(kind, form):
    plain, texts = latent_model(kind), documents(LENGTHS)
    assert_trains_alike(patched(plain), plain, BATCHES[form](texts), texts)


def test_a_gpu_gives_the_same_logits_and_gradients(gpu):
    plain, texts = latent_model().to(gpu), [x.to(gpu) for x in documents(LENGTHS)]
    with c128.use_backend("triton"):
        assert_trains_alike(patched(plain), plain, padded(texts, "left"), texts)


def test_a_product_for_each_head_and_its_gradients_have_the_heads_side_by_side(device):
    shapes = (5, 3, 4), (4, 3, 6), (5, 3, 2)
    x, matrices, tail = (torch.randn(s, device=device).double().requires_grad_() for s in shapes)
    out = per_head(x, matrices.transpose(0, 1), tail)
    assert_close(out, torch.cat([torch.einsum("nha,ahb->nhb", x, matrices), tail], dim=2))
    assert out.is_contiguous()
    assert torch.autograd.grad(out.sum(), x)[0].is_contiguous()
    assert torch.autograd.gradcheck(per_head, (x, matrices.transpose(0, 1), tail))


def test_hopper_serves_the_real_head_sizes(fast_gpu):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "index_topk": 32}
    exact, texts = latent_model(**sizes).to(fast_gpu), [x.to(fast_gpu) for x in documents(LENGTHS)]
    plain = copy.deepcopy(exact).bfloat16()
    ours, batch = patched(plain), packed(texts)
    logits = [torch.cat([model(x[None]).logits[0] for x in texts]) for model in (plain, exact)]
    error, plain_error = ((x - logits[1]).norm() for x in (ours(**batch).logits[0], logits[0]))
    assert error < 2 * plain_error


@pytest.mark.slow
def test_the_triton_kernels_train_and_continue_a_cache(interpreter):
    plain, texts = latent_model(), documents(LENGTHS)
    ours, batch = patched(plain), padded(texts, "left")
    assert_trains_alike(ours, plain, batch, texts)
    cache = getattr(ours(**{k: x[:, :-1] for k, x in batch.items()}, use_cache=True), CACHE)
    logits = ours(batch["input_ids"][:, -1:], batch["attention_mask"], **{CACHE: cache}).logits
    assert_close(logits, ours(**batch).logits[:, -1:])


def test_yarn_scales_the_logits_as_it_does_unpatched():
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "mscale_all_dim": 1.0}
    rope |= {"mscale": 1.0, "original_max_position_embeddings": 16}
    plain = latent_model("DeepseekV32", rope_parameters=rope, max_position_embeddings=64)
    texts = documents(LENGTHS)
    assert_trains_alike(patched(plain), plain, packed(texts), texts)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(reentrant):
    plain, texts = latent_model().train(), documents(LENGTHS)
    ours = patched(plain)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(ours, plain, packed(texts), texts)


def test_lora_trains_on_every_projection_but_takes_no_dropout():
    peft = pytest.importorskip("peft")
    names = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj", "weights_proj"]
    lora = peft.LoraConfig(r=2, target_modules=names, init_lora_weights=False, lora_dropout=0.1)
    plain, texts = peft.get_peft_model(latent_model(), lora).eval(), documents(LENGTHS)
    assert_trains_alike(ours := patched(plain), plain, packed(texts), texts)
    assert any("kv_b_proj" in name for name in gradients(ours))
    with pytest.raises(ValueError, match=r"kv_b_proj .* can have no dropout"):
        ours.train()(texts[0][None])


def adapted(method, **fields):
    peft = pytest.importorskip("peft")
    fields = {"target_modules": ["kv_b_proj"], "task_type": "CAUSAL_LM"} | fields
    model = peft.get_peft_model(latent_model(), getattr(peft, f"{method}Config")(**fields))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) / 10
    return model.eval()


@pytest.mark.parametrize(
    ("method", "fields"), [("Lora", {"use_dora": True}), ("LoHa", {}), ("Vera", {"r": 2})]
)
def test_a_linear_adapter_of_kv_b_proj_trains(method, fields):
    plain, texts = adapted(method, **fields), documents(LENGTHS)
    assert_trains_alike(patched(plain), plain, packed(texts), texts)


@pytest.mark.parametrize(
    ("method", "fields", "name"),
    [
        ("Beft", {}, "beft"),  # a bias
        ("Lily", {"r": 2}, "lily"),  # routed by the tokens
        ("Pvera", {"r": 2}, "pvera"),  # noise for each token
        ("Lora", {"alora_invocation_tokens": [1]}, "ALora"),  # only for the last tokens
    ],
)
def test_an_adapter_of_kv_b_proj_that_is_no_matrix_is_refused(method, fields, name):
    with pytest.raises(ValueError, match=f"kv_b_proj .* can have no {name} adapter"):
        patched(adapted(method, **fields))(input_ids=documents([9])[0][None])


def test_each_row_may_have_its_own_adapter_except_on_kv_b_proj():
    batch = {"input_ids": torch.stack(documents([9, 9])), "adapter_names": ["default", "__base__"]}
    plain = adapted("Lora", target_modules=["q_b_proj", "kv_a_proj_with_mqa", "o_proj"])
    assert_close(patched(plain)(**batch).logits, plain(**batch).logits)
    with pytest.raises(ValueError, match=r"kv_b_proj .* can have no adapter for each row"):
        patched(adapted("Lora"))(**batch)


def test_an_adapted_model_is_one_graph():
    plain, ids = adapted("Lora"), documents([9])[0][None]
    ours = torch.compile(patched(plain), fullgraph=True, backend="eager")
    assert_close(ours(input_ids=ids, use_cache=False).logits, plain(input_ids=ids).logits)


def test_autocast_is_as_near_to_fp32_as_it_is_unpatched():
    plain, ids = latent_model(index_topk=32), documents([30])[0][None]  # rounding changes no choice
    exact = plain(ids).logits
    with torch.autocast("cpu", torch.bfloat16):
        errors = [(model(ids).logits - exact).norm() for model in (patched(plain), plain)]
    assert errors[0] <= 2 * errors[1]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("beams", [1, 2])
def test_generate_gives_the_tokens_of_each_prompt_alone(kind, beams):
    plain, texts = latent_model(kind), documents([9, 2])
    options = {"max_new_tokens": 5, "do_sample": False, "num_beams": beams, "pad_token_id": 0}
    tokens = patched(plain).generate(**padded(texts, "left"), **options)
    expected = [plain.generate(text[None], use_cache=False, **options)[0, -5:] for text in texts]
    assert_same_bits(tokens[:, -5:], torch.stack(expected))


def test_a_cache_is_cropped_and_continued_by_several_tokens():
    plain, ids = latent_model(), torch.stack(documents([20, 20]))
    ours = patched(plain)
    cache = getattr(ours(ids[:, :15], use_cache=True), CACHE)
    cache.crop(-4)
    assert_close(ours(ids[:, 11:], **{CACHE: cache}).logits, plain(ids).logits[:, 11:])


def expected_loss(plain, text):
    """Summed over tokens and layers, from transformers' attention weights and plain scores."""
    calls, indexers = [], [x.self_attn for x in plain.model.layers if x.self_attn.indexer]
    hooks = [
        x.register_forward_hook(lambda *call: calls.append(call), with_kwargs=True)
        for x in indexers
    ]
    plain(text[None])
    total = 0
    for hook, (attention, _, given, outputs) in zip(hooks, calls, strict=True):
        hook.remove()
        x, indexer = given["hidden_states"][0].detach(), attention.indexer
        q = indexer.wq_b(attention.q_a_layernorm(attention.q_a_proj(x)).detach())
        both = torch.cat([q.view(len(x), 32, 16), indexer.k_norm(indexer.wk(x))[:, None]], dim=1)
        cos, sin = (y[0, :, None, :4] for y in given["position_embeddings"])
        is_glm = "Glm" in type(attention).__name__
        a, b = (both[..., 0:8:2], both[..., 1:8:2]) if is_glm else (both[..., :4], both[..., 4:8])
        both = torch.cat([a * cos - b * sin, a * sin + b * cos, both[..., 8:]], dim=2)
        terms = (both[:, :32] @ both[:, 32].T).relu() * indexer.weights_proj(x)[..., None]
        target = outputs[1][0].mean(0).detach()
        logs = (terms.sum(1) / (32 * 16) ** 0.5).masked_fill(target == 0, -1e9).log_softmax(1)
        total = total + F.kl_div(logs, target, reduction="sum")
    return total


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reentrant", [None, True])
def test_train_indexer_adds_the_divergence_from_attentions_weights(kind, reentrant):
    plain, texts = latent_model(kind).train(), documents(LENGTHS)
    ours = c128.hf.patch(copy.deepcopy(plain), train_indexer=True)
    if reentrant:
        ours.gradient_checkpointing_enable({"use_reentrant": True})
    batch = padded(texts, "left")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"].cumsum(1) <= 1, -100)
    own = sum(plain(x[None], labels=x[None]).loss * (len(x) - 1) for x in texts)
    expected = own / (sum(LENGTHS) - 3) + sum(expected_loss(plain, x) for x in texts) / sum(LENGTHS)
    loss = ours(**batch, labels=labels).loss
    (loss + expected).backward()
    assert_close((loss, gradients(ours)), (expected, gradients(plain)))
    assert all(x.grad.any() for name, x in ours.named_parameters() if "indexer" in name)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "backend"), [(KINDS[0], "aot_eager"), (KINDS[1], "inductor")])
def test_training_compiles_in_one_graph(kind, backend):
    eager = c128.hf.patch(latent_model(kind).train(), train_indexer=True)
    ours, batch = copy.deepcopy(eager), packed(documents(LENGTHS))
    losses = [
        x(**batch).loss for x in (torch.compile(ours, fullgraph=True, backend=backend), eager)
    ]
    sum(losses).backward()
    assert_close((losses[0], gradients(ours)), (losses[1], gradients(eager)))


@pytest.mark.slow
def test_a_compiled_forward_generates():
    eager, batch = patched(latent_model()), padded(documents([9, 2]), "left")
    ours, options = copy.deepcopy(eager), {"max_new_tokens": 5, "pad_token_id": 0}
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend="aot_eager")
    assert_same_bits(ours.generate(**batch, **options), eager.generate(**batch, **options))


def test_no_tensor_has_tokens_times_tokens_elements():
    ours, ids = patched(latent_model(index_n_heads=2)), documents([600])[0][None]
    with LargestTensor() as largest:
        ours(ids, labels=ids).loss.backward()
    assert largest.elements < 600**2 / 4


@pytest.mark.parametrize("kind", KINDS)
def test_a_patched_model_pickles_and_unpatch_restores_it(kind):
    plain, ids = latent_model(kind), documents([20])[0][None]
    ours = c128.hf.patch(patched(plain), train_indexer=True)
    ours = pickle.loads(pickle.dumps(ours))
    assert ours.state_dict().keys() == plain.state_dict().keys()
    assert_close(ours(ids).logits, plain(ids).logits)
    c128.hf.unpatch(ours)
    assert [*map(type, ours.modules())] == [*map(type, plain.modules())]
    assert_same_bits(ours(ids, labels=ids).loss, plain(ids, labels=ids).loss)


def test_calls_that_are_not_served_are_refused_by_name():
    plain, batch = latent_model(), packed(documents([5, 4]))
    ours, ids = patched(plain), batch["input_ids"]
    for message, options in {
        "output_attentions": {"output_attentions": True},
        "4-D attention_mask": {"attention_mask": torch.zeros(1, 1, 9, 9)},
        "filled by a patched model": {CACHE: getattr(plain(ids, use_cache=True), CACHE)},
        "nor be continued": {CACHE: getattr(ours(**batch, use_cache=True), CACHE)},
        "packed documents cannot continue": {
            CACHE: getattr(ours(ids, use_cache=True), CACHE),
            "position_ids": batch["position_ids"],
        },
    }.items():
        with pytest.raises(ValueError, match=message):
            ours(ids, **options)
    with pytest.raises(ValueError, match="only a DynamicCache, got StaticCache"):
        ours.generate(ids, max_new_tokens=2, cache_implementation="static")


def test_models_and_options_that_are_not_served_are_refused_by_name():
    for name, value in ("quantize_keys", True), ("cache_dtype", torch.float16):
        with pytest.raises(ValueError, match=f"{name} needs a DeepSeek-V4 model, got GlmMoeDsa"):
            c128.hf.patch(latent_model(), **{name: value})
    with pytest.raises(ValueError, match="attention_dropout must be 0"):
        c128.hf.patch(latent_model(attention_dropout=0.1))
    with pytest.raises(ValueError, match="AXK2Attention is not served"):
        c128.hf.patch(latent_model("AXK2"))


def test_torch_func_grad_gives_the_unpatched_models_gradients():
    plain, ids = latent_model(), documents([21])[0][None]
    assert_close(*(func_gradients(x, ids) for x in (patched(plain), plain)))
