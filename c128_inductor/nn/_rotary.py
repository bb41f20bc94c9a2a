"""The rotary table."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from c128_inductor._batch.forms import Jagged
from c128_inductor._checks import FLOATS, INDICES, check_tensor
from c128_inductor._compat import real_tensors
from c128_inductor._config import AttentionConfig
from c128_inductor.nn._small_steps import within_a_turn


class RotaryEmbedding(nn.Module):
    """The `(cos, sin)` of a layer type, plain or YaRN, for `apply_rope` and `rope=`.

    Its frequencies stay fp32 whatever the module is cast to, and are not in its `state_dict`.
    """

    inv_freq: Tensor

    def __init__(self, config: AttentionConfig) -> None:
        super().__init__()
        with real_tensors():
            frequencies, self.attention_factor = _frequencies(config)
            self._exact_frequencies = frequencies.tolist()
        self.register_buffer("inv_freq", torch.tensor(self._exact_frequencies), persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.inv_freq = self.inv_freq.new_tensor(self._exact_frequencies, dtype=torch.float32)

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Two fp32 tensors `[..., P / 2]`, for positions of any shape or a NestedTensor."""
        check_tensor("positions", positions, INDICES + FLOATS)
        if positions.is_nested:
            form = Jagged("positions", positions)
            cos, sin = self.forward(positions.values())
            return form.unpack(cos), form.unpack(sin)
        angles = within_a_turn(positions[..., None].float() * self.inv_freq.to(positions.device))
        if self.attention_factor == 1:
            return angles.cos(), angles.sin()
        return angles.cos() * self.attention_factor, angles.sin() * self.attention_factor

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every move and cast calls this. Follow a move, but restore the fp32 frequencies."""
        super()._apply(fn, recurse)
        self.reset_parameters()
        return self


def _frequencies(config: AttentionConfig) -> tuple[Tensor, float]:
    """Each channel pair's angle per position, and the factor that scales cos and sin.

    They are rounded exactly as in transformers, since the last bit matters at a million positions.
    """
    rope = config._rope
    channels = int(config.head_dim * rope["partial_rotary_factor"])
    if channels % 2 or not 0 < channels <= config.head_dim:
        raise ValueError(
            "head_dim * partial_rotary_factor must be even, positive and at most head_dim, "
            f"got {channels}"
        )
    if config._is_sparse and channels > config.index_head_dim:
        raise ValueError(
            f"index_head_dim must be at least the {channels} rotary channels, "
            f"got {config.index_head_dim}"
        )
    exponents = torch.arange(0, channels, 2, dtype=torch.float32, device="cpu") / channels
    periods = rope["rope_theta"] ** exponents
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type == "default":
        return 1 / periods, 1.0
    if rope_type == "yarn":
        return _yarn(periods, rope, config.max_position_embeddings)
    raise ValueError(f"rope_type must be 'default' or 'yarn', got {rope_type!r}")


def _yarn(periods: Tensor, rope: dict[str, Any], max_positions: int) -> tuple[Tensor, float]:
    """Slow pairs are stretched by `factor`, fast ones are kept, and those between are blended."""
    trained = rope.get("original_max_position_embeddings", max_positions)
    factor = rope.get("factor") or max_positions / trained
    pairs = len(periods)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained / (math.tau * times), rope["rope_theta"])

    first = max(math.floor(pair_that_turns(rope.get("beta_fast") or 32)), 0)
    last = min(math.ceil(pair_that_turns(rope.get("beta_slow") or 1)), 2 * pairs - 1)
    pair = torch.arange(pairs, dtype=torch.float32, device="cpu")
    kept = 1 - ((pair - first) / (last - first or 1e-3)).clamp(0, 1)
    frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.get("attention_factor") is not None:
        return frequencies, rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return frequencies, gain(rope["mscale"]) / gain(rope["mscale_all_dim"])
    return frequencies, gain(1)
