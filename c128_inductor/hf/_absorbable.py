"""Checks that `kv_b_proj` is one matrix for every token, as the absorbed form needs.

The matrix is read by calling the module on the identity. An adapter that adds a bias, draws noise
or looks at its input would answer that call too, with a wrong matrix.
"""

from typing import Any

from torch import nn

from c128_inductor._compat import fail, forward_pre_hooks

_ONE_MATRIX = "a patched model multiplies kv_b_proj into the queries, so it can have no"

# PEFT's methods, by their packages under `peft.tuners`, and the variants of its LoRA.
_LINEAR_METHODS = (
    *("adalora", "boft", "c3a", "deft", "delora", "fourierft", "frod", "glora", "gralora", "hira"),
    *("hra", "ia3", "ln_tuning", "loha", "lokr", "lora", "miss", "oft", "osf", "paca", "peanut"),
    *("psoft", "randlora", "road", "shira", "supertuning", "tinylora", "unilora", "vblora"),
    *("vera", "waveft"),
)
_LINEAR_VARIANTS = ("BdLora", "Dora", "Kasa", "MiCA", "QALora")


def check_absorbable(projection: nn.Module) -> None:
    for part in projection.modules():
        if isinstance(part, nn.Dropout) and part.training and part.p > 0:
            fail(ValueError, f"{_ONE_MATRIX} dropout: set lora_dropout=0, or do not adapt it")
        if getattr(part, "bias", None) is not None:
            fail(ValueError, f"{_ONE_MATRIX} bias")
        if hasattr(part, "adapter_layer_names"):
            _check_adapter(part)


def _check_adapter(layer: Any) -> None:
    owner = getattr(layer.forward, "__self__", layer)  # X-LoRA replaces a LoRA layer's `forward`
    packages = [type(x).__module__.split(".") for x in (layer, owner)]
    methods = [x[2] for x in packages if x[:2] == ["peft", "tuners"]]
    variants = [
        type(x).__name__.removesuffix("LinearVariant")
        for x in getattr(layer, "lora_variant", {}).values()
    ]
    for name in *methods, *variants:
        if name not in _LINEAR_METHODS and name not in _LINEAR_VARIANTS:
            fail(
                ValueError,
                f"{_ONE_MATRIX} {name} adapter, which is not known to be one linear map for all "
                "the tokens: leave kv_b_proj out of target_modules",
            )
    if len(adapter_names(layer)) > 1:
        fail(
            ValueError,
            f"{_ONE_MATRIX} adapter for each row: pass no adapter_names, or leave kv_b_proj out of "
            "target_modules",
        )


def adapter_names(module: nn.Module) -> list[str]:
    """The adapter of each row, which PEFT hands to its modules through a hook."""
    given = [getattr(hook, "keywords", {}) for hook in forward_pre_hooks(module)]
    return [name for keywords in given for name in keywords.get("adapter_names", ())]
