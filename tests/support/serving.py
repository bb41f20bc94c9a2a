"""A model with every type of layer, and a server that checks it against the stateless layers."""

import contextlib
import copy

import pytest
import torch

import c128_inductor as c128
from tests.support.harness import offsets_of

HEAVY, SLIDING = "heavily_compressed_attention", "sliding_attention"
SPARSE = "compressed_sparse_attention"

# Ratios this small close groups and fill pages within a few hundred tokens.
TINY = {
    "hidden_size": 8,
    "num_attention_heads": 2,
    "head_dim": 8,
    "q_lora_rank": 8,
    "o_groups": 2,
    "o_lora_rank": 4,
    "partial_rotary_factor": 0.5,
    "sliding_window": 6,
    "compress_rates": {HEAVY: 3, SPARSE: 2},
    "index_n_heads": 16,
    "index_head_dim": 8,
    "index_topk": 4,
}


class WideRotary(c128.nn.RotaryEmbedding):
    """In fp64 for an fp64 model, where Inductor's and eager's fp32 cosines would tell apart."""

    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("like", torch.empty(0), persistent=False)

    def forward(self, positions):
        dtype = torch.promote_types(self.like.dtype, torch.float32)
        angles = positions[..., None].to(dtype) * self.inv_freq
        return angles.cos(), angles.sin()


class Stack(torch.nn.Sequential):
    """Layers in a row, each with a residual connection."""

    def __init__(self, layer_types=(HEAVY, SPARSE, SLIDING), **fields):
        configs = [c128.nn.AttentionConfig(layer_type=x, **TINY | fields) for x in layer_types]
        super().__init__(*map(c128.nn.CompressedAttention, configs))
        self.width = configs[0].hidden_size
        for layer in self:
            layer.rotary_emb = WideRotary(layer.config)
        for name, parameter in self.named_parameters():
            if name.endswith(("sinks", "position_bias")):
                torch.nn.init.normal_(parameter)

    def forward(self, x, batch, **cache):
        for layer in self:
            x = x + layer(x, batch, **cache)
        return x


class Decoder(torch.nn.Module):
    """Holds its cache, so that an exported program does too."""

    def __init__(self, layer, cache):
        super().__init__()
        self.layer, self.cache = layer, cache

    def forward(self, x, batch):
        return self.layer(x, batch, cache=self.cache)


class Server:
    """Feeds random tokens through a cache, and keeps each slot's for the stateless model."""

    def __init__(self, model, **limits):
        self.model = self.forward = model
        self.cache, self.tokens = c128.Cache(model, **limits), {}
        self.like = next(model.parameters()).detach()

    def draw(self, counts, rows=None):
        """New tokens for `{slot: count}`, packed, and NaN up to `rows`."""
        x = self.like.new_full((rows or sum(counts.values()), self.model.width), torch.nan)
        new = x[: sum(counts.values())].normal_().split([*counts.values()])
        for slot, tokens in zip(counts, new, strict=True):
            self.tokens[slot] = torch.cat([self.tokens.get(slot, x[:0]), tokens])
        return x

    def feed(self, counts, **padding):
        batch = self.cache.extend([*counts], [*counts.values()], **padding)
        self.check(counts, self.forward(self.draw(counts, batch.rows), batch, cache=self.cache))

    def check(self, counts, y):
        torch.testing.assert_close(y[: sum(counts.values())], self.stateless(counts))

    @torch.no_grad()
    def stateless(self, counts):
        whole = [self.tokens[slot] for slot in counts]
        lengths = [*map(len, whole)]
        x = torch.cat([self.like.new_empty(0, self.model.width), *whole])
        y = self.model(x, offsets_of(lengths, x.device)).split(lengths)
        new = [rows[len(rows) - count :] for rows, count in zip(y, counts.values(), strict=True)]
        return torch.cat([x[:0], *new])

    def rollback(self, slot, count):
        self.cache.rollback([slot], [count])
        self.tokens[slot] = self.tokens[slot][: len(self.tokens[slot]) - count]

    def free(self, slot):
        self.cache.free([slot])
        del self.tokens[slot]


@contextlib.contextmanager
def failing(module):
    """The block must call `module`, which then runs out of memory."""

    def run_out(*_):
        raise torch.OutOfMemoryError

    with module.register_forward_pre_hook(run_out), pytest.raises(torch.OutOfMemoryError):
        yield


def twin(cache):
    """A copy. The steps of both then have no serial numbers, in which they would differ."""
    cache._origin.has_uncounted = True
    return copy.deepcopy(cache)


def spoil(cache):
    """Fill a new cache with NaN, which all bits set is in FP8 pages too."""
    for pool in (x for x in cache.buffers() if x.dtype != torch.int64):
        pool.fill_(torch.nan if pool.is_floating_point() else 255)
