"""A decode step on pools of random keys, and its formula for one token at a time."""

import torch

from c128_inductor.kernels.common import pages
from tests.support import reference
from tests.support.accuracy import assert_accurate
from tests.support.harness import random_indices, random_inputs

RATIO, SCALE, EPS = 4, 0.2, 1e-6


class Step:
    """Sequences given as (position, new tokens), with two rows of padding. Unused memory is NaN."""

    def __init__(
        self, sequences, stored, device="cpu", dtype=torch.bfloat16, window=9, listed=False, **sizes
    ):
        position, count = torch.tensor(sequences).T
        rows, sizes = int(count.sum()) + 2, {"heads": 3, "channels": 24, "pairs": 3} | sizes
        self.inputs = random_inputs(rows, device, dtype, **sizes)
        self.indices = random_indices(rows, 150, device, 300) if listed else None
        self.window, self.ring = window, (window // pages.PAGE_ROWS + 1) * pages.PAGE_ROWS
        page_counts = -(-((position + count) // RATIO) // pages.PAGE_ROWS)
        self.pages = (torch.randperm(int(page_counts.sum())) + 1).to(device, torch.int32)
        ring_rows = self.ring * torch.arange(len(sequences), 0, -1)
        entry_rows = (page_counts.cumsum(0) - page_counts) * pages.PAGE_ROWS
        columns = count.cumsum(0) - count, count, position, ring_rows, entry_rows
        self.table = torch.stack(columns, dim=1).to(device, torch.int32)

        counts = (len(sequences) + 1) * self.ring // pages.PAGE_ROWS, len(self.pages) + 1
        self.pools = [pages.empty(n, sizes["channels"], stored, device) for n in counts]
        for pool in self.pools:
            pool.fill_(255 if stored == pages.FP8 else torch.nan)
        spread = torch.logspace(-4, 0.5, sizes["channels"], device=device)
        found = [self.rows_seen(*sequence) for sequence in self.table[:, 1:].tolist()]
        for pool, rows in zip(self.pools, map(torch.cat, zip(*found, strict=True)), strict=True):
            keys = torch.randn(len(rows), len(spread), device=device) * spread
            pages.write(pool, rows, keys.to(dtype))

    def rows_seen(self, count, position, ring_row, entry_row):
        """Of each pool, by `count` tokens from `position` on."""
        first, end = max(position + 1 - self.window, 0), position + count
        window = ring_row + torch.arange(first, end, device=self.pages.device) % self.ring
        return window, pages.rows_of(self.pages)[entry_row:][: end // RATIO]

    def arguments(self, backend, dtype=None, sequences=None):
        table = self.table[:sequences]
        rows = slice(None if sequences is None else int(table[:, 1].sum()))
        q, cos, sin = (self.inputs[name][rows] for name in ("q", "cos", "sin"))
        tensors = q.to(dtype), *self.pools, table, self.pages, self.ring, self.inputs["sink"]
        options = cos, sin, RATIO, self.window, SCALE, EPS, self.indices, backend
        return *tensors, *options

    def decode(self, backend, **changes):
        out, lse = torch.ops.c128.decode(*self.arguments(backend, **changes))
        return {"out": out, "lse": lse}

    def plain(self, dtype):
        q, cos, sin, sink = (self.inputs[name] for name in ("q", "cos", "sin", "sink"))
        q = reference.query(q.to(dtype), cos, sin, EPS)
        out, lse = torch.zeros_like(q), q.new_zeros(q.shape[:2])
        for query_row, count, position, *rows in self.table.tolist():
            for token in range(query_row, query_row + count):
                window, entries = self.rows_seen(1, position + token - query_row, *rows)
                if self.indices is not None:
                    listed = self.indices[token]
                    entries = entries[listed[(listed >= 0) & (listed < len(entries))]]
                parts = zip(self.pools, (window, entries), strict=True)
                keys = torch.cat([pages.read(*part, q.shape[2], dtype) for part in parts])
                logits = torch.cat([q[token] @ keys.T * SCALE, sink.to(dtype)[:, None]], 1)
                out[token], lse[token] = logits.softmax(1)[:, :-1] @ keys, logits.logsumexp(1)
        return {"out": reference.rope(out, cos[:, None], -sin[:, None]), "lse": lse}

    def check(self, backend):
        plain, exact = self.plain(self.inputs["q"].dtype), self.plain(torch.float64)
        assert_accurate(self.decode(backend), plain, exact)
