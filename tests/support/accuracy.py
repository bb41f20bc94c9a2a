"""Judges a result against fp64, by the error that plain PyTorch makes in the same dtype."""

import torch
import torch.nn.functional as F

NEIGHBOURS = 32  # on each side of a row


def assert_accurate(ours, plain, exact, *, each_row=True):
    """Each argument maps names to tensors. Both the whole of each and its rows must be accurate.

    `each_row` must be off where rounding can change a choice, such as a token's top k. That moves
    one row by any amount, and need not be a row that plain PyTorch's rounding moves.
    """
    assert ours.keys() == exact.keys()
    for name, right in exact.items():
        assert ours[name].shape == right.shape, name
        if not right.numel():
            continue
        errors, plain_errors = (_row_norms(x[name] - right) for x in (ours, plain))
        roundings = torch.finfo(ours[name].dtype).eps / 2 * _row_norms(right)

        # Twice plain PyTorch's error, or twice that of rounding the exact result once.
        error, budget = errors.norm(), 2 * max(plain_errors.norm(), roundings.norm())
        assert error <= budget, f"{name}: the error is {error:.3g}, and {budget:.3g} is allowed"

        if not each_row:
            continue
        budgets = _row_budgets(torch.maximum(plain_errors, roundings), budget)
        row = int((errors - budgets).argmax())
        assert errors[row] <= budgets[row], (
            f"{name}: the error of row {row} of {len(errors)} is {errors[row]:.3g}, "
            f"and {budgets[row]:.3g} is allowed"
        )


def _row_budgets(yardsticks, whole_budget):
    """Four times the largest yardstick near each row, or four times its share of the whole budget.

    A row's own yardstick is too noisy. Its error follows the size of the terms that were summed and
    not that of their sum, and in one row the sum and plain PyTorch's error may both be near zero by
    chance. Nearby rows, which are a token's other heads and the next tokens, sum terms of about the
    same size. The largest yardstick of the whole tensor would be too lax, since a sequence's first
    rows are many times larger than its last.

    The share covers rows whose exact result cancels, such as the gradient of a query with one key.
    Plain PyTorch gets zero there, and a kernel that reads the rounded output does not. The price is
    that a row far smaller than the average row is bounded only in absolute terms.
    """
    nearby = F.max_pool1d(yardsticks[None], 2 * NEIGHBOURS + 1, stride=1, padding=NEIGHBOURS)[0]
    return 4 * nearby.clamp(min=whole_budget / len(yardsticks) ** 0.5)


def _row_norms(x):
    """A row is the last dimension, or an element of a vector."""
    x = x.detach().double()
    return (x.flatten(0, -2) if x.dim() > 1 else x.reshape(-1, 1)).norm(dim=1)
