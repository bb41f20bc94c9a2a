"""The indexer's loss over every visible entry, on the Hopper kernels of the listed loss."""

from c128_inductor.kernels.indexer.divergence.inputs import Inputs
from c128_inductor.kernels.indexer.divergence.listed import Backend, records_of
from c128_inductor.kernels.indexer.scores import cuda as scores
from c128_inductor.kernels.indexer.target import cuda as target
from c128_inductor.kernels.runtime.library import Library

NEEDS_HOPPER = True

_backend = Backend(scores, target)
declines, forward, backward = _backend.declines, _backend.forward, _backend.backward


def library(inputs: Inputs) -> Library:
    return target.library(records_of(inputs)[1])


def backward_library(inputs: Inputs) -> Library:
    """It holds the backward's kernel, and the forward uses it too."""
    return scores.library(records_of(inputs)[0])
