"""The work of the CPU backend is linear in the number of sequences."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.scaling import WORKLOADS, compressed_attention
from c128_inductor._ops.registry import KERNEL_OPS
from c128_inductor.kernels.common import formulas, visible

aten = torch.ops.aten
OUR_OPS = {op.overload: op for op in KERNEL_OPS}

# These touch only some rows of their first argument.
GATHERS, SCATTERS = (aten.index, aten.searchsorted), (aten.index_add_, aten.index_put_)
ALLOCATIONS = aten.new_zeros, aten.new_empty, aten.new_full


class Work(TorchDispatchMode):
    """Counts the elements that ATen ops read and write inside our ops."""

    elements, is_inside = 0, False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in OUR_OPS:
            self.is_inside = True
            with self:
                result = OUR_OPS[func]._run(*args)
            self.is_inside = False
            return result
        result = func(*args, **kwargs or {})
        if self.is_inside and not func.is_view:
            touched = [args, result]
            if func.overloadpacket in (*GATHERS, *SCATTERS, *ALLOCATIONS):
                touched = [args[1:], None if func.overloadpacket in SCATTERS else result]
            self.elements += sum(x.numel() for x in tree_leaves(touched) if torch.is_tensor(x))
        return result


def work_of(step):
    with Work() as work:
        step()
    return work.elements


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    """So that a few sequences take as many blocks as thousands otherwise would."""
    monkeypatch.setattr(formulas, "_CPU_BLOCK_ELEMENTS", 1 << 13)
    monkeypatch.setattr(visible, "_MOST_TOKENS", 16)


@pytest.mark.parametrize("name", WORKLOADS)
def test_ten_times_the_sequences_take_ten_times_the_work(name):
    few = 10 if name == "jagged_attention" else 40  # which takes a block for each sequence
    small, large = (work_of(WORKLOADS[name](sequences)) for sequences in (few, 10 * few))
    assert 5 * small < large < 10.5 * small


def test_a_window_longer_than_the_sequences_costs_as_one_of_their_length():
    huge, fitting = (work_of(compressed_attention(40, window=n)) for n in (2**31, 8))
    assert huge == fitting
