"""A patched model with a `c128.Cache`, judged by the unpatched one on each sequence alone."""

import importlib
import re

import pytest
import torch
import torch.nn.functional as F

import c128_inductor as c128
from tests.support.harness import ROOT
from tests.support.hf_models import CACHE, assert_close, documents, patched, tiny_model, uncached
from tests.support.serving import HEAVY, SPARSE


class Decoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = patched(model)
        self.cache = c128.Cache(self.model, max_sequences=3, max_tokens=600)

    def forward(self, ids, batch):
        return self.model(ids[None], offsets=batch, **{CACHE: self.cache}).logits[0]


@torch.no_grad()
def check(model, cache, texts, step, counts, **padding):
    spans = {slot: slice(n := cache.lengths.get(slot, 0), n + counts[slot]) for slot in counts}
    ids = torch.cat([texts[slot][span] for slot, span in spans.items()])
    batch = cache.extend([*counts], [*counts.values()], **padding)
    logits = step(F.pad(ids, (0, batch.rows - len(ids))), batch)[: len(ids)]
    expected = [model(texts[x][None, : span.stop]).logits[0, span] for x, span in spans.items()]
    assert_close(logits, torch.cat(expected))


def test_one_call_serves_new_prompts_and_decodes():
    model, texts = tiny_model(), documents([200] * 3)
    decoder = Decoder(model)
    for counts in {2: 127, 0: 3}, {2: 1, 1: 140, 0: 30}, {0: 1, 1: 1, 2: 2}:
        check(model, decoder.cache, texts, decoder, counts)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["compile", "export", "strict export"])
@torch.no_grad()
def test_a_padded_step_is_one_graph(how):
    model, texts = tiny_model(layer_types=[SPARSE]), documents([60] * 3)
    decoder = Decoder(model)
    example = torch.zeros(4, dtype=torch.long), decoder.cache.extend([], [], pad_to=4)
    if how == "compile":
        step = torch.compile(decoder, fullgraph=True, backend="aot_eager")
    else:
        step = torch.export.export(decoder, example, strict="strict" in how).module()
    step(*example)
    check(model, decoder.cache, texts, decoder, {0: 40, 1: 7})
    with torch.compiler.set_stance("fail_on_recompile"):
        for counts in {0: 1, 1: 1}, {2: 3, 0: 1}:
            check(model, decoder.cache, texts, step, counts, pad_to=4)


def test_a_wrong_call_is_refused_before_anything_is_stored():
    decoder, ids = Decoder(tiny_model(layer_types=[HEAVY])), documents([4])[0][None]
    model, batch, cache = decoder.model, decoder.cache.extend([0], [4]), {CACHE: decoder.cache}
    with pytest.raises(TypeError, match=r"offsets must be the batch that Cache\.extend returned"):
        model(ids, **cache)
    with pytest.raises(TypeError, match=r"must be the c128\.Cache that made offsets"):
        model(ids, offsets=batch)
    with pytest.raises(ValueError, match=r"packed as \[1, 4\] beside offsets, got \[2, 2\]"):
        model(ids.view(2, 2), offsets=batch, **cache)
    with pytest.raises(ValueError, match="attention_mask must be None beside offsets"):
        model(ids, torch.ones_like(ids), offsets=batch, **cache)
    assert_close(decoder(ids[0], batch), model(ids).logits[0])


def test_the_example_answers_each_request_as_generate_does(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("serve")
    model, texts = tiny_model(layer_types=[SPARSE]), documents([30, 1, 50, 20, 9])
    requests = [example.Request(text.tolist(), count) for count, text in enumerate(texts, 1)]
    example.serve(patched(model), requests, slots=3, max_tokens=80)
    for request, text in zip(requests, texts, strict=True):
        assert [request.reply] == uncached(model, [text], max_new_tokens=request.count).tolist()

    monkeypatch.setattr("sys.argv", ["serve.py", "--requests=1"])
    example.main()
    assert re.fullmatch(
        r"1 requests, \d+ new tokens, \d+ tokens a second\n", capsys.readouterr().out
    )


@pytest.mark.slow
@torch.no_grad()
def test_a_padded_step_replays_as_a_cuda_graph(gpu):
    model, texts = tiny_model(gpu), documents([140] * 3, gpu)
    decoder, graph = Decoder(model), torch.cuda.CUDAGraph()
    ids, batch = texts[0].new_zeros(4), decoder.cache.extend([], [], pad_to=4)
    decoder(ids, batch)  # loads the kernels, which a capture may not do
    with torch.cuda.graph(graph):
        logits = decoder(ids, batch)

    def replay(new, _):
        ids.copy_(new)
        graph.replay()
        return logits

    check(model, decoder.cache, texts, decoder, {0: 126, 1: 7})
    for counts in {0: 1, 1: 1}, {2: 3, 0: 1}, {0: 2}:
        check(model, decoder.cache, texts, replay, counts, out=batch)
    check(model, decoder.cache, texts, decoder, {0: 1, 2: 30})


def test_the_example_refuses_what_it_cannot_serve(monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("serve")
    for prompt, count in ([], 1), ([1], 0), ([1] * 80, 1):
        with pytest.raises(ValueError, match="a request needs a prompt and a count"):
            example.serve(None, [example.Request(prompt, count)], slots=1, max_tokens=80)
    example.transformers.LlamaConfig().save_pretrained(tmp_path)
    monkeypatch.setattr("sys.argv", ["serve.py", str(tmp_path)])
    with pytest.raises(SystemExit):
        example.main()
    assert "must be a DeepSeek-V4, got llama" in capsys.readouterr().err
