"""`generate` with `attn_implementation="c128"` gives the logits of eager attention."""

import pytest
import torch

from tests.support.hf_models import assert_close, documents, padded
from tests.support.hf_ordinary import DECODERS, WINDOW, batch_of, eager_and_ours

PROMPTS = (9, 1, 4)  # longer and shorter than the window, and all outgrow it


def logits_of(model, **arguments):
    options = {"max_new_tokens": WINDOW + 2, "do_sample": False, "disable_compile": True}
    outputs = model.generate(
        **options | arguments, output_logits=True, return_dict_in_generate=True
    )
    return torch.stack(outputs.logits, dim=1)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", [*DECODERS, "t5", "bart"])
def test_a_padded_batch_generates_like_each_prompt_alone(name, cache):
    eager, ours = eager_and_ours(name)
    prompts = documents(PROMPTS)
    batch = padded(prompts, "left" if name in DECODERS else "right")
    expected = torch.cat([logits_of(eager, input_ids=prompt[None]) for prompt in prompts])
    assert_close(logits_of(ours, **batch, cache_implementation=cache), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"use_cache": False},
        {"prefill_chunk_size": 4},
        {"cache_implementation": "static"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_prompts_with_gaps_generate_as_in_eager_attention(options):
    batch = batch_of(documents(PROMPTS), "gaps")[0]
    batch = {name: batch[name][:, :-1] for name in ("input_ids", "attention_mask")}
    eager, ours = eager_and_ours("gemma2")
    assert_close(logits_of(ours, **batch, **options), logits_of(eager, **batch, **options))


def test_drafts_and_chunked_attention_generate_as_in_eager_attention():
    ids = documents([5])[0].repeat(3)[None]
    for name, options in ("qwen3", {"prompt_lookup_num_tokens": 3}), ("llama4_text", {}):
        eager, ours = eager_and_ours(name)
        assert_close(logits_of(ours, input_ids=ids, **options), logits_of(eager, input_ids=ids))
