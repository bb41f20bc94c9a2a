"""Plans that the paged compressor must refuse, each with its message."""

import torch

from tests.support.paged import SPARSE
from tests.support.paged_reference import COMPRESS, DECODE, WRITE, pack

# For 10 input rows and 10 pages of 4 rows, with overlap.
BAD_PLANS = [
    ("prefill", [(8, 9, 9, 0, 1)], [], "buffer_len over"),
    ("prefill", [(8, 9, 1, 10, 1)], [], "reads a page outside kv_buffer"),
    ("prefill", [(8, 9, 5, 0, -1)], [], "reads a page outside kv_buffer"),
    ("prefill", [(8, 10, 0, 0, 1)], [], "reads a row outside kv_input"),
    ("prefill", [(8, 5, 1, 0, 1)], [], "reads a row outside kv_input"),
    ("prefill", [], [(0, 0), (10, 1)], "reads a row outside kv_input"),
    ("prefill", [], [(0, 0), (2**31, 1)], "reads a row outside kv_input"),
    ("prefill", [], [(0, 0), (1, 40)], "writes outside kv_buffer"),
    ("prefill", [], [(0, 0), (1, -1)], "writes outside kv_buffer"),
    ("decode", [(1, 40, 0, 10)], None, "writes outside kv_buffer"),
    ("decode", [(8, 7, 10, 1)], None, "reads a page outside kv_buffer"),
    ("decode", [(8, 7, 0, 2)], None, "closes a group in a page that it does not write"),
    ("prefill", [(10, 9, 0, 0, 1)], [], "was made for another ratio"),
    ("prefill", [(4, 9, 0, 0, 1)], [], "was made for another ratio or overlap"),
    ("prefill", [(8, 9, 8, 0, 1)], [], "was made for another ratio or overlap"),
    ("decode", [(8, 7, 1, 1)], None, "was made without overlap"),
    ("decode", [(4, 6, 0, 1)], None, "was made for another ratio"),
]


def bad_call(launcher, groups, writes, device="cpu"):
    if launcher == "decode":
        return *SPARSE.random_state(1, device, torch.float32), pack(DECODE, groups, device)
    plans = pack(COMPRESS, groups, device), pack(WRITE, writes, device)
    return *SPARSE.random_state(10, device, torch.float32), *plans
