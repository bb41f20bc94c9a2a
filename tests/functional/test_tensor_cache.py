"""`tensor_cache`."""

import weakref

import pytest
import torch

import c128_inductor as c128


@pytest.fixture
def scaled():
    @c128.tensor_cache
    def scaled(x, factor=2):
        return x * factor

    return scaled


def test_the_same_tensor_and_equal_values_give_the_remembered_result(scaled):
    x = torch.arange(3)
    assert scaled(x, 1000) is scaled(x, int("1000"))
    assert scaled(x, factor=x) is scaled(x, factor=x)
    assert scaled(x) is not scaled(x.clone())
    assert (scaled(x, 2).dtype, scaled(x, 2.0).dtype) == (torch.int64, torch.float32)


def test_a_change_in_place_is_noticed_in_an_argument_a_view_of_it_or_the_result(scaled):
    x = torch.arange(3)
    scaled(x)
    x[1:].add_(1)
    assert scaled(x).tolist() == [0, 4, 6]
    scaled(x).zero_()
    assert scaled(x).tolist() == [0, 4, 6]


def test_tensors_inside_containers_count():
    total = c128.tensor_cache(lambda parts: parts[0] + parts[1]["b"])
    a, b = torch.ones(1), torch.ones(1)
    assert total([a, {"b": b}]) is total([a, {"b": b}])
    b.add_(1)
    assert total([a, {"b": b}]).item() == 3


def test_the_256_latest_results_are_kept(scaled):
    x = torch.ones(1)
    results = [scaled(x, factor) for factor in range(256)]
    assert scaled(x, 0) is results[0]
    scaled(x, 256)
    assert all(scaled(x, factor) is results[factor] for factor in (0, *range(2, 256)))
    assert scaled(x, 1) is not results[1]


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("function", [torch.sin, lambda x: x, lambda x: x[1:], torch.detach])
def test_no_dead_tensor_is_kept_alive(function, requires_grad):
    cached, x = c128.tensor_cache(function), torch.ones(3, requires_grad=requires_grad)
    references = weakref.ref(x), weakref.ref(cached(x))
    del x
    assert [reference() for reference in references] == [None, None]


def test_it_steps_aside_for_inference_tensors(scaled):
    ordinary = torch.ones(1)
    with torch.inference_mode():
        x = torch.ones(1)
        assert [scaled(x).item(), scaled(x.add_(1)).item()] == [2, 4]
        scaled(ordinary).zero_()
        assert scaled(ordinary).item() == 2
    assert not scaled(ordinary).is_inference()


def test_a_result_made_under_autocast_is_not_served_outside_it():
    square, x = c128.tensor_cache(lambda x: x @ x), torch.ones(2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        assert square(x).dtype == torch.bfloat16
    assert square(x).dtype == torch.float32


def test_it_steps_aside_for_unhashable_arguments():
    cached, x = c128.tensor_cache(lambda x, steps: x + len(steps)), torch.zeros(1)
    assert [cached(x, {1}).item(), cached(x, {1, 2}).item()] == [1, 2]


def test_it_steps_aside_under_compile(scaled):
    x = torch.ones(1)
    remembered = scaled(x)
    compiled = torch.compile(lambda x: scaled(x), fullgraph=True, backend="aot_eager")
    assert compiled(x) is not remembered
    assert compiled(x.add_(1)).item() == 4


def test_it_steps_aside_during_cuda_graph_capture(scaled, gpu):
    x = torch.ones(1, device=gpu)
    scaled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = scaled(x)
    x.add_(1)
    graph.replay()
    assert captured.item() == 4


def test_an_argument_that_starts_to_require_a_gradient_gets_it(scaled):
    x = torch.ones(3)
    scaled(x)
    scaled(x.requires_grad_()).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_a_parameter_that_its_module_casts_is_computed_again(scaled):
    module = torch.nn.Linear(1, 1).requires_grad_(False)
    scaled(module.weight)
    assert scaled(module.double().weight).dtype == torch.float64
