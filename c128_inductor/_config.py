"""The sizes of a layer."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from c128_inductor._checks import check_flag, check_float, check_int, check_int32

HEAVY = "heavily_compressed_attention"
SPARSE = "compressed_sparse_attention"
SLIDING = "sliding_attention"

# These may be of any size: the window is clamped, and the other never reaches a kernel.
_UNBOUNDED = ("sliding_window", "max_position_embeddings")
_OWN_FIELDS = ("layer_type", "train_indexer", "quantize_keys")  # which transformers' config lacks


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """The fields of transformers' `DeepseekV4Config`, with the defaults of DeepSeek-V4-Flash.

    `rope_parameters` is flat (YaRN's settings, for compressed layers alone), or nested under
    `"main"` for sliding layers and `"compress"` for the others. Two fields are not
    transformers'. Without `train_indexer` a sparse layer's indexer is frozen, and `quantize_keys`
    rounds the keys as the serving engines do.
    """

    layer_type: str = HEAVY
    hidden_size: int = 4096
    num_attention_heads: int = 64
    head_dim: int = 512
    q_lora_rank: int = 1024
    o_groups: int = 8
    o_lora_rank: int = 1024
    sliding_window: int = 128
    compress_rates: dict[str, int] = field(default_factory=lambda: {HEAVY: 128, SPARSE: 4})
    index_n_heads: int = 64
    index_head_dim: int = 128
    index_topk: int = 512
    train_indexer: bool = False
    quantize_keys: bool = False
    rms_norm_eps: float = 1e-6
    partial_rotary_factor: float = 64 / 512
    rope_theta: float = 10_000.0
    compress_rope_theta: float = 160_000.0
    rope_parameters: dict[str, Any] | None = None
    max_position_embeddings: int = 1_048_576

    def __post_init__(self) -> None:
        if self.layer_type not in (HEAVY, SPARSE, SLIDING):
            raise ValueError(
                f"layer_type must be {HEAVY!r}, {SPARSE!r} or {SLIDING!r}, got {self.layer_type!r}"
            )
        for spec in fields(self):
            if spec.type is int:
                check = check_int if spec.name in _UNBOUNDED else check_int32
                check(spec.name, getattr(self, spec.name), 1)
            elif spec.type is float:
                check_float(spec.name, getattr(self, spec.name), 0)
        if self.layer_type != SLIDING:
            if not isinstance(rates := self.compress_rates, Mapping) or self._ratio is None:
                raise TypeError(
                    f"compress_rates must be a dict that holds {self.layer_type!r}, got {rates!r}"
                )
            check_int32(f"compress_rates[{self.layer_type!r}]", self._ratio, 1)
        check_flag("quantize_keys", self.quantize_keys)
        if self.quantize_keys and self._is_sparse and self.index_head_dim.bit_count() > 1:
            raise ValueError(
                "index_head_dim must be a power of two for the Hadamard matrix of quantize_keys, "
                f"got {self.index_head_dim}"
            )
        if self._width % self.o_groups:
            raise ValueError(
                f"o_groups must divide num_attention_heads * head_dim = {self._width}, "
                f"got {self.o_groups}"
            )

    @classmethod
    def _from_hf(cls, config: Any, layer_type: str, **overrides: Any) -> Self:
        names = [x.name for x in fields(cls) if x.name not in _OWN_FIELDS]
        sizes = {name: getattr(config, name) for name in names}
        return cls(layer_type=layer_type, **sizes | overrides)

    @property
    def _width(self) -> int:
        return self.num_attention_heads * self.head_dim

    @property
    def _ratio(self) -> int | None:
        return None if self.layer_type == SLIDING else self.compress_rates.get(self.layer_type)

    @property
    def _is_sparse(self) -> bool:
        return self.layer_type == SPARSE

    @property
    def _rope(self) -> dict[str, Any]:
        """This layer type's rotary parameters, as one flat dict with the defaults filled in."""
        sliding = self.layer_type == SLIDING
        given = self.rope_parameters or {}
        defaults = {
            "rope_theta": self.rope_theta if sliding else self.compress_rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
        }
        if "main" in given and "compress" in given:
            return defaults | given["main" if sliding else "compress"]
        # DeepSeek's own code does not scale cos and sin, and the flat form follows it.
        return defaults if sliding else {"attention_factor": 1.0} | given | defaults
