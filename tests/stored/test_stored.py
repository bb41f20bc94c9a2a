"""Files that an earlier release wrote still open. They are never written again."""

import gzip
import importlib
import io
import pickle
import pickletools
import zipfile

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import treespec_loads

import c128_inductor as c128
from c128_inductor._cache.progress import Origin
from c128_inductor._compat import flatten
from tests.support.harness import ROOT
from tests.support.serving import Decoder, Server, Stack

FOLDER = ROOT / "tests" / "stored" / "0.1.0"


def load(name, weights_only=False):
    file = io.BytesIO(gzip.decompress((FOLDER / f"{name}.pt.gz").read_bytes()))
    return torch.load(file, weights_only=weights_only)


def test_a_cache_of_format_1_and_its_planned_batch_carry_on():
    """The batch is what an exported decode step takes, and saves as its example."""
    stored = torch.load(ROOT / "tests" / "stored" / "cache-1.pt", weights_only=True)
    server = Server(Stack(), max_sequences=3, max_tokens=300, max_rollback=4)
    server.model.load_state_dict(stored["weights"])
    server.cache.load_state_dict(stored["cache"])
    server.tokens = stored["tokens"]
    assert server.cache.lengths == {0: 202, 1: 3, 2: 4}

    server.check({0: 2, 2: 1}, server.model(stored["x"], stored["batch"], cache=server.cache))
    assert flatten(stored["batch"])[1] == flatten(server.cache.extend([], [], pad_to=4))[1]
    server.rollback(0, 4)
    server.feed({0: 1, 1: 40, 2: 40})


@pytest.mark.parametrize("family", ["compressed", "indexer", "jagged", "paged", "chunks"])
def test_an_exported_program_gives_the_same_results(family):
    stored = load(family)
    program = torch.export.load(io.BytesIO(stored["program"]))
    assert "c128" in program.graph_module.code
    assert_close(program.module()(*stored["inputs"]), stored["results"])


def old_decode_step(stored):
    treespec_loads.cache_clear()  # another test may have loaded it
    with pytest.warns(UserWarning, match="release 0.1.0 exported this decode step"):
        return torch.export.load(io.BytesIO(stored["program"]))


def test_an_exported_decode_step_takes_the_batches_of_a_new_cache():
    """The program holds the keys of two sequences. The new cache only plans for it."""
    stored = load("decode")
    program = old_decode_step(stored)
    layer = c128.nn.CompressedAttention(c128.nn.AttentionConfig(**stored["config"]))
    cache = c128.Cache(layer, max_sequences=2, max_tokens=100)
    cache.extend([0, 1], [20, 7])
    batch = cache.extend([1, 0], [2, 1], pad_to=4)
    assert_close(program.module()(stored["x"], batch), stored["y"])
    assert flatten(program.example_inputs[0][1])[1] == flatten(batch)[1]


@pytest.mark.parametrize("then", ["eager", "compiled", "exported", "saved", "pickled"])
@torch.no_grad()
def test_other_steps_carry_on_from_an_exported_one_that_counts_no_tokens(then, monkeypatch):
    stored = load("decode")
    layer = c128.nn.CompressedAttention(c128.nn.AttentionConfig(**stored["config"]))
    decoder, x = Decoder(layer, c128.Cache(layer, 2, 100)), stored["x"]
    program = torch.export.export(decoder, (x, decoder.cache.extend([], [], pad_to=4)))
    old = old_decode_step(stored).module()
    old.load_state_dict(decoder.state_dict(), assign=True, strict=False)
    old(x, decoder.cache.extend([0], [4], pad_to=4))
    if then in ("saved", "pickled"):
        saved = pickle.dumps(decoder if then == "pickled" else decoder.state_dict())
        monkeypatch.setattr(Origin, "has_uncounted", False)  # as in another process
        if then == "pickled":
            decoder = pickle.loads(saved)
        else:
            decoder.load_state_dict(pickle.loads(saved))
    compiled = torch.compile(decoder, backend="aot_eager", fullgraph=True)
    step = {"compiled": compiled, "exported": program.module()}.get(then, decoder)
    y = step(x, decoder.cache.extend([0], [4], pad_to=4))
    assert_close(y, layer(x.repeat(2, 1)[None])[0, 4:])


def test_only_a_decode_step_that_counts_no_tokens_is_saved_as_one(monkeypatch):
    old = old_decode_step(load("decode"))
    server = Server(Stack(), max_sequences=2, max_tokens=100)
    example = server.draw({}, 4), server.cache.extend([], [], pad_to=4)
    new = torch.export.export(Decoder(server.model, server.cache), example)
    monkeypatch.setattr(Origin, "has_uncounted", False)  # as in another process
    torch.export.save(new, file := io.BytesIO())
    torch.export.load(file)
    assert not Origin.has_uncounted
    torch.export.save(old, file := io.BytesIO())
    old_decode_step({"program": file.getvalue()})


def test_a_pickled_layer_and_a_pickled_batch_give_the_same_results():
    stored, packed = load("layer"), load("batch", weights_only=True)
    assert_close(stored["layer"](stored["x"], stored["offsets"]), stored["y"])
    assert_close(stored["layer"](stored["x"], packed["batch"]), packed["y"])
    assert_close(c128.positions(packed["batch"]), packed["positions"])


def test_a_pickled_routed_module_is_still_routed_and_only_once():
    stored = load("routed")
    x = torch.nested.nested_tensor_from_jagged(stored["x"], stored["offsets"])
    module, forward = stored["module"], stored["module"].forward
    assert_close(module(x).values(), stored["y"])
    assert "jagged" in [call.op for call in c128.explain(module, x).calls]
    assert c128.route_sdpa(module).forward is forward


def test_a_pickled_public_name_is_the_current_one():
    stored = load("names")
    assert stored["public"] == {name: getattr(c128, name) for name in stored["public"]}
    assert stored["Slice"] is c128.distributed.Slice
    assert str(stored["report"]).startswith("plan")


@pytest.mark.parametrize("pickled_again", [False, True])
def test_layers_pickled_with_their_cache_and_a_planned_batch_carry_on(pickled_again):
    stored = load("generation")
    if pickled_again:
        stored = pickle.loads(pickle.dumps(stored))
    layers, cache, x = stored["layers"], stored["cache"], stored["x"]
    assert cache.lengths == {0: 140, 1: 27, 2: 141}
    assert_close([layer(x[:21], stored["batch"], cache=cache) for layer in layers], stored["first"])
    with pytest.raises(ValueError, match="slot 0 can roll back 4 tokens at most"):
        cache.rollback([0], [5])
    cache.rollback([0], [3])
    batch = cache.extend([0, 2], [1, 1])
    assert_close([layer(x[21:], batch, cache=cache) for layer in layers], stored["second"])


@torch.no_grad()
def test_a_pickled_patched_model_and_its_dynamic_cache_carry_on():
    release = pytest.importorskip("transformers").__version__.rpartition(".")[0]
    if not (FOLDER / f"patched-{release}.pt.gz").exists():
        pytest.skip("transformers reads only the pickles of its own release")
    stored = load(f"patched-{release}")
    model, ids, logits = stored["model"], stored["ids"], stored["logits"]
    assert_close(model(ids, use_cache=False).logits, logits)
    assert_close(model(ids[:, 11:], past_key_values=stored["cache"]).logits, logits[:, 11:])
    assert_close(model.generate(ids, max_new_tokens=4, do_sample=False), stored["tokens"])
    with pytest.raises(ValueError, match="this cache holds nothing"):
        model(ids, past_key_values=stored["unfilled"])
    assert_close(c128.hf.unpatch(model)(ids, use_cache=False).logits, logits, rtol=1e-4, atol=1e-4)


def test_every_name_in_a_pickled_patched_model_is_found_with_any_transformers():
    pytest.importorskip("transformers")
    file = io.BytesIO(gzip.decompress((FOLDER / "patched-5.17.pt.gz").read_bytes()))
    pickled = zipfile.ZipFile(file).read("archive/data.pkl")
    names = {name for op, name, _ in pickletools.genops(pickled) if op.name == "GLOBAL"}
    ours = [name.split() for name in names if name.startswith("c128_inductor")]
    assert ["c128_inductor.hf._generation", "Stored"] in ours
    assert all(hasattr(importlib.import_module(module), name) for module, name in ours)
