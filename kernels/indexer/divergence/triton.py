"""The indexer's loss over every visible entry, on the Triton kernels of the listed loss."""

from c128_inductor.kernels.indexer.divergence.listed import Backend
from c128_inductor.kernels.indexer.scores import triton as scores
from c128_inductor.kernels.indexer.target import triton as target

_backend = Backend(scores, target)
declines, forward, backward = _backend.declines, _backend.forward, _backend.backward
