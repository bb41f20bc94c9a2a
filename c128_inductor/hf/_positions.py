"""What a patched DeepSeek-V4 makes of `position_ids` that do not count each sequence from 0.

transformers rotates tokens by `position_ids`, and entries by their own count. Other values than the
tokens' count therefore have a meaning only in a model without entries, and there we follow them.
Any other call gets the answer for the count, and a warning.
"""

import warnings
from typing import Any

from torch import Tensor

from c128_inductor._cache.progress import runs_once
from c128_inductor._compat import anywhere, is_traced
from c128_inductor._config import SLIDING
from c128_inductor.hf._plan import ForwardBatch
from c128_inductor.hf._sequences import TokenLayout


def packed_positions(plan: ForwardBatch, arguments: dict[str, Any], positions: Tensor) -> Tensor:
    """The call's columns of `positions`, for each packed row of its plan."""
    layout = TokenLayout(arguments | {"attention_mask": None})
    return plan.pack(layout.new(positions).to(plan.batch.offsets.device))


def located_step(step: ForwardBatch, arguments: dict[str, Any]) -> ForwardBatch:
    """The step as the layers get it.

    It takes its `position_ids` only now, since a wrapper such as PEFT's may change them after the
    step was planned.
    """
    plan = step.located()
    given, is_used = arguments.get("position_ids"), step.follows_positions
    if given is None:
        given, is_used = step.columns, step.counts_padding
    if given is not None and is_used is not False:
        given = packed_positions(plan, arguments, given)
        if isinstance(is_used, Tensor):
            given = given.where(is_used.to(given.device), plan.positions)
        plan.positions = given
    return plan


def only_slides(body: Any) -> bool:
    return all(kind == SLIDING for kind in body.config.layer_types)


def check_step(body: Any, plan: ForwardBatch, arguments: dict[str, Any]) -> None:
    """Warn once if a cached call's `position_ids` are not followed. This reads the device."""
    if plan.batch is None:
        check_whole(body, arguments)
    elif not plan.follows_positions and _may_warn(body, arguments):
        given = packed_positions(plan, arguments, arguments["position_ids"])
        counted = plan.located()
        if anywhere((given != counted.positions) & counted.is_token):
            _warn_of_count(body)


def check_whole(body: Any, arguments: dict[str, Any]) -> None:
    """The same for a call that continues no cache, where a jump has a warning of its own."""
    given = arguments.get("position_ids")
    if given is None or not runs_once(given) or arguments.get("cu_seq_lens_q") is not None:
        return
    layout = TokenLayout(arguments)
    is_token = layout.is_token()
    if anywhere((layout.new(given) != layout.counts()) & is_token):
        if layout.has_jump():
            warn_of_jumps(body, layout)
        elif _may_warn(body, arguments) and (not only_slides(body) or anywhere(~is_token)):
            _warn_of_count(body)


def check_not_repeated(cache: Any, inputs: dict[str, Any]) -> None:
    """With drafts, the first step of `generate` is given all its input, whatever is cached."""
    given, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    if given is None or (mask is not None and mask.shape[-1] > given.shape[-1]):
        return
    if (held := cache.get_seq_length()) and not anywhere(given[:, 0] != 0):
        raise ValueError(
            f"with drafts, transformers' generate would add the {held} cached tokens a second "
            "time: pass an empty cache or, if there is no padding, only the new tokens with the "
            "whole attention_mask"
        )


def warn_of_jumps(body: Any, layout: TokenLayout) -> None:
    if (
        not is_traced(layout.positions)
        and "c128_has_warned" not in vars(body)
        and layout.has_jump()
    ):
        body.c128_has_warned = True
        warnings.warn(
            "position_ids jump to a position other than 0. A patched model takes that for the "
            "start of another document, which sees nothing before it and counts from 0.",
            stacklevel=2,
        )


def _may_warn(body: Any, arguments: dict[str, Any]) -> bool:
    given = arguments.get("position_ids")
    is_readable = given is not None and runs_once(given)
    return is_readable and "c128_has_warned_of_positions" not in vars(body)


def _warn_of_count(body: Any) -> None:
    body.c128_has_warned_of_positions = True
    warnings.warn(
        "position_ids do not count each sequence's tokens from 0, including those in the cache and "
        "leaving out padding. A patched model rotates the tokens by that count instead, as "
        "transformers does the compressed entries, so its results may differ from the unpatched "
        "model's.",
        stacklevel=2,
    )
