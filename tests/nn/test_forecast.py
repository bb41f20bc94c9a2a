"""The libraries that start to compile when the first one is missing."""

import copy
from functools import partial

import pytest
import torch

from c128_inductor import _build
from c128_inductor.kernels.runtime import nvcc
from c128_inductor.kernels.runtime.library import HOPPER
from c128_inductor.nn._forecast import libraries_of, libraries_of_layers
from tests.support.harness import offsets_of, random_tokens, small_layer
from tests.support.serving import HEAVY, SLIDING, SPARSE
from tests.support.targets import GPUS, Target, pretending_to_be

CPU, DEVICE = Target("cpu", "torch"), torch.device("cpu")


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", [SLIDING, HEAVY, SPARSE])
def test_the_forecast_is_what_a_training_step_calls(kind, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    layer, x = small_layer(CPU, layer_type=kind).to(dtype), random_tokens(9, CPU).to(dtype)
    step = partial(layer, x, offsets_of([9], "cpu"), return_indexer_loss=kind == SPARSE)
    with torch.autocast("cpu", enabled=autocast):
        called = set(_build.libraries_of([step], HOPPER)) - {nvcc.probe(HOPPER)}
        with pretending_to_be(GPUS["sm_90"]):
            assert set(libraries_of(layer, DEVICE)) == called


def test_another_gpu_compiles_no_hopper_kernel():
    layer = small_layer(CPU, layer_type=SPARSE).bfloat16()
    with pretending_to_be(GPUS["sm_80"]):
        assert {x.name for x in libraries_of(layer, DEVICE)} == {"plan", "compress"}


def test_a_copied_layer_is_found_on_its_own_device_only():
    layer = copy.deepcopy(small_layer(CPU, head_dim=256, partial_rotary_factor=0.25)).half()
    with pretending_to_be(GPUS["sm_90"]):
        assert set(libraries_of(layer, DEVICE)) <= set(libraries_of_layers(DEVICE))
        assert not set(libraries_of_layers(torch.device("cpu", 7)))
