"""The quicker forms that a patched DeepSeek-V4 takes in a decode step."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import c128_inductor as c128
from c128_inductor.nn import _small_steps
from tests.support.accuracy import assert_accurate
from tests.support.harness import deterministic
from tests.support.hf_models import CACHE, documents, patched, tiny_model, transformers


@torch.no_grad()
def test_a_decode_step_fuses_only_the_norms_that_nothing_observes(device, monkeypatch):
    model, ids = patched(tiny_model(device)).bfloat16(), documents([9], device)[0][None]

    def decode():
        cache = transformers.DynamicCache()
        model(ids[:, :-1], **{CACHE: cache})
        with mock.patch.object(F, "rms_norm", wraps=F.rms_norm) as fused:
            return model(ids[:, -1:], **{CACHE: cache}).logits, fused.call_count

    monkeypatch.setattr(_small_steps, "_DEVICES", ())
    expected, unfused = decode()
    monkeypatch.setattr(_small_steps, "_DEVICES", (device,))
    logits, count = decode()
    assert count == unfused + 6
    torch.testing.assert_close(logits, expected, rtol=0.02, atol=0.05)
    with model.model.layers[0].self_attn.kv_norm.register_forward_hook(lambda *_: None):
        assert decode()[1] == unfused + 5
    with deterministic():
        assert decode()[1] == unfused


@torch.no_grad()
def check_sinkhorn_is_fused(device, streams, iterations):
    plain = tiny_model(device, hc_mult=streams, hc_sinkhorn_iters=iterations)
    plain.model.layers[0].attn_hc.fn.normal_()
    x = torch.randn(5, 1, streams, plain.config.hidden_size, device=device).bfloat16()
    expected, ours = plain.model.layers[0].attn_hc(x), patched(plain)
    sums = mock.Mock(wraps=torch.sum)
    with mock.patch.object(torch.Tensor, "sum", lambda *args, **kwargs: sums(*args, **kwargs)):
        results = ours.model.layers[0].attn_hc(x)
    torch.testing.assert_close(results, expected)
    assert sums.call_count == 2
    assert type(c128.hf.unpatch(ours).model.layers[0].attn_hc) is type(
        plain.model.layers[0].attn_hc
    )


@pytest.mark.parametrize(("streams", "iterations"), [(4, 20), (3, 2), (4, 1)])
def test_a_decode_step_fuses_sinkhorns_iterations(interpreter, monkeypatch, streams, iterations):
    monkeypatch.setattr(_small_steps, "_DEVICES", (interpreter,))
    check_sinkhorn_is_fused(interpreter, streams, iterations)


@pytest.mark.parametrize("streams", [3, 4])
def test_a_decode_step_fuses_sinkhorns_iterations_on_a_gpu(gpu, streams):
    check_sinkhorn_is_fused(gpu, streams, 20)


def compiled_with_graph(module, *inputs):
    """Its results under Inductor, and the graph that Dynamo traced."""
    graphs = []

    def backend(graph, examples):
        graphs.append(graph.code)
        return torch._inductor.compile(graph, examples)

    return torch.compile(module, backend=backend, fullgraph=True)(*inputs), *graphs


@torch.no_grad()
def test_a_compiled_decode_step_holds_the_sinkhorn_kernel(gpu):
    plain = tiny_model(gpu, hc_mult=4, hc_sinkhorn_iters=20)
    x = torch.randn(5, 1, 4, plain.config.hidden_size, device=gpu)
    results, graph = compiled_with_graph(patched(plain).model.layers[0].attn_hc, x)
    torch.testing.assert_close(results, plain.model.layers[0].attn_hc(x))
    assert "triton_kernel_wrapper" in graph


@torch.no_grad()
def test_a_compiled_token_reads_its_experts_in_place(device, monkeypatch):
    monkeypatch.setattr(_small_steps, "_DEVICES", (device,))
    plain = tiny_model(device).bfloat16()
    x, weights = torch.randn(1, 32, device=device).bfloat16(), torch.rand(1, 2, device=device)
    routing = torch.tensor([[1, 0]], device=device), weights
    result, graph = compiled_with_graph(patched(plain).model.layers[0].mlp.experts, x, *routing)
    experts = plain.model.layers[0].mlp.experts
    expected, exact = experts(x, *routing), experts.double()(x.double(), *routing)
    assert_accurate(*({"y": y} for y in (result, expected, exact)))
    assert "bmm" not in graph
