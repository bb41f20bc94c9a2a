"""Makes the paged compressor's state and plans, and judges a call."""

from typing import NamedTuple

import torch

import c128_inductor as c128
from tests.support import paged_reference
from tests.support.accuracy import assert_accurate

CHANNELS, SLOTS = 64, 5


class Ring(NamedTuple):
    ratio: int
    ring_size: int
    overlap: bool

    def __str__(self):
        return f"{self.ratio}-in-{self.ring_size}" + "-overlap" * self.overlap

    def random_state(self, rows, device, dtype, buffer_dtype=None, channels=CHANNELS):
        """`kv_buffer`, `kv_input` and `ape`."""
        width, pages = channels * (1 + self.overlap), SLOTS * self.ring_size // self.ratio
        return (
            torch.randn(pages, self.ratio, 2 * width).to(device, buffer_dtype or dtype),
            torch.randn(rows, 2 * width).to(device, dtype),
            torch.randn(self.ratio, width).to(device),
        )

    def plan_prefill(self, sequences, device, spare_rows=0):
        """For a `(seq_len, extend_len, slot)` of each sequence."""
        rows = sum(new for _, new, _ in sequences) + spare_rows
        return c128.plan_prefill(*columns(sequences, 3, device), num_tokens=rows, **self._asdict())

    def plan_decode(self, sequences, device):
        """For a `(seq_len, slot)` of each sequence."""
        return (c128.plan_decode(*columns(sequences, 2, device), **self._asdict()),)

    def mixed_call(self, launcher, device):
        """The row count and the plans of a call with sequences of every kind, and padding."""
        r = self.ratio
        if launcher == "decode":
            sequences = [(r, 3), (5 * r + 1, 0), (r, -1), (4 * r, 4), (1, 1)]
            return len(sequences), self.plan_decode(sequences, device)
        sequences = [(2 * r + 1, 2 * r + 1, 3), (5 * r, 1, 0), (r, r, -1), (4 * r + 2, r + 3, 4)]
        sequences.append((r + 1, 2, 1))
        return sum(new for _, new, _ in sequences) + 2, self.plan_prefill(sequences, device, 2)


HEAVY, SPARSE = Ring(128, 128, False), Ring(4, 8, True)
RINGS = [HEAVY, SPARSE, Ring(128, 256, False), Ring(4, 16, True), Ring(5, 15, False)]
LAUNCHERS = {"prefill": c128.compress_prefill, "decode": c128.compress_decode}


def columns(sequences, count, device):
    return torch.tensor(sequences, dtype=torch.int64, device=device).view(-1, count).unbind(1)


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_follows_the_formats(launcher, state, plans, overlap, function=None, **options):
    """The entries are accurate, and the buffer is exact."""
    kv_buffer, kv_input, ape = state
    reference, inputs = getattr(paged_reference, launcher), (kv_input, ape, *plans)
    expected = kv_buffer.clone()
    plain = reference(expected.clone(), *inputs, overlap=overlap, dtype=torch.float32)
    exact = reference(expected, *inputs, overlap=overlap, dtype=torch.float64)
    ours = (function or LAUNCHERS[launcher])(kv_buffer, *inputs, overlap=overlap, **options)
    assert ours.dtype == options.get("out_dtype", kv_input.dtype)
    assert_accurate({"out": ours}, {"out": plain.to(ours.dtype)}, {"out": exact})
    assert not ours[~exact.any(1)].any()
    assert_same_state(kv_buffer, expected)
