"""The wrappers around a patched model's methods. They plan each call once for all its layers.

The *body* is the `DeepseekV4Model`, and a *head* is a model that holds it and generates.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import DeepseekV4ForCausalLM, DeepseekV4Model, DynamicCache

from c128_inductor._batch.batch import DEFAULT_RATIO
from c128_inductor._cache.model import Cache
from c128_inductor._cache.plan import Step
from c128_inductor._compat import (
    as_text,
    expect_true,
    fail,
    forbids_graph_breaks,
    is_exporting,
    is_transformed,
    skip_when_outermost,
)
from c128_inductor.hf._attention import PatchedAttention
from c128_inductor.hf._cache import PagedCacheLayer
from c128_inductor.hf._cache_setup import (
    FOR_DRAFTS,
    attentions_of,
    first_cache,
    is_recording,
    order_of,
    paged_layer_of,
    restore,
    static_cache,
    unfilled_cache,
)
from c128_inductor.hf._indexer import Losses, with_losses
from c128_inductor.hf._plan import ForwardBatch
from c128_inductor.hf._positions import (
    check_not_repeated,
    check_step,
    check_whole,
    located_step,
    only_slides,
    packed_positions,
)
from c128_inductor.hf._sequences import CACHE_NAMES, TokenLayout, cache_of
from c128_inductor.hf._tensor_step import TensorStep

PARAMETERS = list(inspect.signature(DeepseekV4Model.forward).parameters)[1:]
HEAD_PARAMETERS = list(inspect.signature(DeepseekV4ForCausalLM.forward).parameters)[1:]
CACHE = next((name for name in CACHE_NAMES if name in PARAMETERS), "cache")
_PLANS_ON_HOST = (
    "this call's cache is planned on the CPU: take the inputs from the model's "
    "prepare_inputs_for_generation, outside the compiled function"
)


def is_patched(body: nn.Module) -> bool:
    return any(isinstance(module, PatchedAttention) for module in body.modules())


def body_forward(inner: Callable[..., Any], body: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers is given neither the mask nor the cache, and the layers get the plan."""
    if not is_patched(body):  # unpatched, but another library's wrapper still calls this
        return inner(*args, **kwargs)
    arguments = dict(zip(PARAMETERS, args, strict=False)) | kwargs
    try:
        return _run_body(inner, body, arguments)
    except BaseException:
        restore(cache_of(arguments))
        raise


def _run_body(inner: Callable[..., Any], body: Any, arguments: dict[str, Any]) -> Any:
    check_options(body, arguments)
    cache, step = cache_of(arguments), arguments.get("c128_plan")
    if isinstance(cache, Cache) or isinstance(arguments.get("offsets"), Step):
        step = _packed_plan(cache, arguments)
        check_step(body, step, arguments)
    elif step is None and cache is None:
        step, cache = _first_plan(body, arguments)
    elif step is None:
        step = _plan_for(body, cache, arguments)
    plan = _plan_for_layers(body, step, arguments)

    ours = {"attention_mask": {"sliding_attention": None}, "use_cache": False, "c128_plan": plan}
    taken = (*CACHE_NAMES, "offsets", "is_causal", "c128_is_checked")
    passed = {name: x for name, x in arguments.items() if name not in taken}
    if "past_key_values" in arguments:  # newer transformers warn that this name is deprecated
        passed["past_key_values"] = None
    if step is not None:
        step.has_started = True
    output = inner(**passed | ours)
    if isinstance(plan.cache, TensorStep):
        plan.cache.close()
    if step is not None and not isinstance(cache, Cache):
        step.has_run = True
    if cache is None:
        return output
    if isinstance(output, tuple):
        return output[0], cache, *output[1:]
    return type(output)(**{**output, CACHE: cache})


def head_forward(inner: Callable[..., Any], body: Any, *args: Any, **kwargs: Any) -> Any:
    """Adds the indexers' loss, and takes a step back if the head fails after the body has run."""
    if not is_patched(body):
        return inner(*args, **kwargs)
    arguments = dict(zip(HEAD_PARAMETERS, args, strict=False)) | kwargs
    cache, step = cache_of(arguments), arguments.get("c128_plan")
    if step is None and cache is not None and not isinstance(cache, Cache):
        step = _plan_for(body, cache, arguments)
        kwargs |= {"c128_plan": step, "c128_is_checked": True}
    if (losses := losses_for(body, arguments)) is not None:
        kwargs["c128_losses"] = losses
    had_run = step is not None and step.has_run
    try:
        output = inner(*args, **kwargs)
        output = output if losses is None else with_losses(output, losses, body, arguments)
        if forbids_graph_breaks() and step is not None and isinstance(step.cache, TensorStep):
            cache.layers[0]._settle()  # so that the next call's graph is that of any other tensors
        return output
    except BaseException:
        if step is not None:
            step.has_run = had_run
        restore(cache)
        raise


@skip_when_outermost
def plan_ahead(body: Any, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook, which runs before any compiled graph begins.

    It plans a cached call, and checks the `position_ids` of any other.
    """
    arguments = dict(zip(PARAMETERS, args, strict=False)) | kwargs
    cache = cache_of(arguments)
    is_compiling = torch.compiler.is_compiling()
    if isinstance(cache, Cache) or not hasattr(body, "c128_trains_indexer"):  # or unpatched
        return None
    if cache is None:
        if "c128_is_checked" in kwargs or arguments.get("position_ids") is None or is_compiling:
            return None
        _check_ahead(body, arguments)
        return args, kwargs | {"c128_is_checked": True}
    if is_compiling and "c128_is_checked" in kwargs:  # by this hook, before the graph began
        return None
    return args, kwargs | {"c128_plan": _plan_for(body, cache, arguments), "c128_is_checked": True}


def prepare_inputs(inner: Callable[..., Any], body: Any, *args: Any, **kwargs: Any) -> Any:
    """Plan a `generate` step here, just before `forward` and so outside any compiled graph."""
    if not is_patched(body):
        return inner(*args, **kwargs)
    if (cache := cache_of(kwargs)) is None or isinstance(cache, Cache):
        return inner(*args, **kwargs)
    # The cache is left out, or a static one would have a 4-D mask built for it.
    inputs = inner(*args, **{name: x for name, x in kwargs.items() if name not in CACHE_NAMES})
    inputs[CACHE] = cache
    if forbids_graph_breaks():
        return inputs
    is_first = kwargs.get("is_first_iteration")
    if is_first and is_recording(cache) and kwargs.get("next_sequence_length", 0) is None:
        check_not_repeated(cache, inputs)
    # A wrapper such as PEFT's may still change the inputs. If they stay wrong, `forward` raises.
    with contextlib.suppress(ValueError):
        if is_first and paged_layer_of(cache, body, inputs).record_past:
            return inputs  # `generate` has yet to say where the prompt ends and the draft begins
        # `generate` counts on from the prompt's positions, and reading them would cost it a wait.
        is_checked = not is_first and TokenLayout.main_input(inputs).shape[1] == 1
        arguments = inputs | {"logits_to_keep": None}
        inputs["c128_plan"] = _cached_plan(body, cache, arguments, is_checked)
    return inputs


def prepare_cache(inner: Callable[..., Any], body: Any, *args: Any, **kwargs: Any) -> Any:
    """`generate` calls this once, before it reads anything of a cache that it was given."""
    given = inspect.signature(inner).bind(*args, **kwargs).arguments.get("model_kwargs", {})
    if isinstance(cache_of(given), Cache):
        raise TypeError(
            "generate takes a DynamicCache or a StaticCache, got a c128.Cache: that serves calls "
            "of the model itself, with offsets from its extend"
        )
    was_recording = is_recording(cache_of(given))
    result = inner(*args, **kwargs)
    if (cache := cache_of(given)) is not None and not was_recording:
        setattr(cache, FOR_DRAFTS, True)
    return result


def prepare_static_cache(inner: Callable[..., Any], body: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_patched(body):
        return inner(*args, **kwargs)
    max_columns = inspect.signature(inner).bind(*args, **kwargs).arguments["max_cache_len"]
    return static_cache(body, max_columns)


def losses_for(body: Any, arguments: dict[str, Any]) -> Losses | None:
    """A collector, if this call of a head trains the indexers."""
    if not getattr(body, "c128_trains_indexer", False):
        return None
    if arguments.get("labels") is not None:
        return Losses()
    trains = not torch.compiler.is_compiling() and body.training and torch.is_grad_enabled()
    if trains and "c128_has_warned_of_labels" not in vars(body):
        body.c128_has_warned_of_labels = True
        warnings.warn(
            "train_indexer=True adds the indexers' loss to the model's own, and this training call "
            "has no labels, so it does not train them. Trainer withholds the labels if it has a "
            "label_smoothing_factor or a compute_loss_func.",
            stacklevel=2,
        )
    return None


def check_options(body: Any, arguments: dict[str, Any]) -> None:
    for layer in body.layers:  # transformers' own attention would get no mask, and look ahead
        if type(getattr(layer, "self_attn", None)).__module__.startswith("transformers.models."):
            fail(ValueError, "this patched model has been given an unpatched layer: patch it again")
    if arguments.get("output_attentions", body.config.output_attentions):
        fail(ValueError, "a patched model has no output_attentions: it never forms the weights")


def _is_causal(body: Any, arguments: dict[str, Any]) -> bool:
    given = arguments.get("is_causal")
    return bool(getattr(body.config, "is_causal", True) if given is None else given)


def _needs_tensors(body: Any, arguments: dict[str, Any]) -> bool:
    """Whether the call needs what pages cannot give: derivatives, a loss or a look ahead."""
    trains_indexer = getattr(body, "c128_trains_indexer", False)
    has_loss = trains_indexer and any(
        arguments.get(x) is not None for x in ("labels", "c128_losses")
    )
    looks_ahead = TokenLayout.main_input(arguments).shape[1] > 1 and not _is_causal(body, arguments)
    return torch.is_grad_enabled() or is_transformed() or has_loss or looks_ahead


def _check_continued(body: Any, arguments: dict[str, Any]) -> None:
    if arguments.get("c128_losses") is not None:
        fail(ValueError, "with train_indexer, a call that continues a cache takes no labels")
    if _is_causal(body, arguments):
        return
    cache, columns = cache_of(arguments), TokenLayout.main_input(arguments).shape[1]
    if not isinstance(cache, Cache):
        layer = cache.layers[0]
        keeps_more = layer.keeps_all or layer.record_past or layer.is_compileable
        if layer.columns < body.config.sliding_window or (columns == 1 and not keeps_more):
            return
    fail(
        ValueError,
        "is_causal=False cannot use a c128.Cache, or continue a cache that has dropped keys, since "
        "its window is one key wider: give the model the whole sequence, or one token at a time "
        "beside a DynamicCache that has the model's config and does not record",
    )


def _first_plan(body: Any, arguments: dict[str, Any]) -> tuple[ForwardBatch | None, Any]:
    """The step and the cache for a call that was given no cache.

    `use_cache` is on by default, also in calls that cannot fill one. Those get no step, and an
    unfilled cache.
    """
    if "c128_is_checked" not in arguments:
        check_whole(body, arguments)
    use_cache = arguments.get("use_cache")
    if not (body.config.use_cache if use_cache is None else use_cache):
        return None, None
    is_checkpointed = body.training and torch.is_grad_enabled() and body.gradient_checkpointing
    if is_checkpointed or is_exporting() or arguments.get("cu_seq_lens_q") is not None:
        return None, unfilled_cache()
    if torch.compiler.is_compiling() or _needs_tensors(body, arguments):
        return first_cache(body, arguments)
    if TokenLayout(arguments).has_documents():
        return None, unfilled_cache()
    cache = DynamicCache(config=body.config)
    return _cached_plan(body, cache, arguments, is_checked=True), cache


@skip_when_outermost
def _plan_for(body: Any, cache: Any, arguments: dict[str, Any]) -> ForwardBatch:
    """The plan of a call with one of transformers' caches. A graph breaks here only if it may."""
    if not torch.compiler.is_compiling():
        return _cached_plan(body, cache, arguments)
    plan, layer = None, next(iter(getattr(cache, "layers", ())), None)
    if isinstance(layer, PagedCacheLayer):
        plan = layer.planned(arguments, _needs_tensors(body, arguments))
    if plan is None and forbids_graph_breaks() and not is_exporting():
        plan = paged_layer_of(cache, body, arguments).plan(arguments, order_of(body))
    return _cached_plan(body, cache, arguments) if plan is None else plan


@torch.compiler.disable(reason=_PLANS_ON_HOST)
def _cached_plan(
    body: Any, cache: Any, arguments: dict[str, Any], is_checked: bool = False
) -> ForwardBatch:
    order = order_of(body) if _needs_tensors(body, arguments) else None
    try:
        plan = paged_layer_of(cache, body, arguments).plan(arguments, order)
        if not (is_checked or plan.is_checked):
            check_step(body, plan, arguments)
    except BaseException:
        restore(cache)
        raise
    plan.is_checked = True
    return plan


_check_ahead = torch.compiler.disable(check_whole)


def _packed_plan(cache: Any, arguments: dict[str, Any]) -> ForwardBatch:
    """The plan of a call that brings a `c128.Cache` and one of its batches."""
    if is_transformed():
        fail(
            ValueError,
            "a c128.Cache serves no call inside torch.func or with forward-mode AD, since it is "
            "written in place: use a DynamicCache",
        )
    step, given = arguments.get("offsets"), TokenLayout.main_input(arguments)
    if not isinstance(cache, Cache):
        got = type(cache).__name__
        fail(TypeError, f"{CACHE} must be the c128.Cache that made offsets, got {got}")
    if not isinstance(step, Step):
        fail(TypeError, "offsets must be the batch that Cache.extend returned, beside a c128.Cache")
    if not (expect_true(given.shape[0] == 1) and expect_true(given.shape[1] == step.rows)):
        fail(
            ValueError,
            f"the tokens must be packed as [1, {as_text(step.rows)}] beside offsets, got "
            f"[{as_text(*given.shape[:2])}]",
        )
    if not expect_true(step.rows > 0):
        fail(ValueError, "a patched model needs at least one token, got a batch of none")
    for name in "attention_mask", "cu_seq_lens_q", "seq_idx":
        if arguments.get(name) is not None:
            fail(ValueError, f"{name} must be None beside offsets, which describe the sequences")
    return ForwardBatch(step, cache)


def _plan_for_layers(
    body: Any, step: ForwardBatch | None, arguments: dict[str, Any]
) -> ForwardBatch:
    """The step, or a whole batch if the call has no cache or is the first to keep tensors."""
    is_causal = _is_causal(body, arguments)
    if step is not None and step.batch is not None:
        _check_continued(body, arguments)
        plan = located_step(step, arguments)
        plan.is_causal = is_causal or TokenLayout.main_input(arguments).shape[1] == 1
        return plan
    layout = TokenLayout(arguments)
    ratios = {layer.config._ratio or DEFAULT_RATIO for layer in attentions_of(body)}
    batch, order = layout.batch(sorted(ratios))
    has_padding = layout.mask is not None or layout.bounds is not None
    plan = ForwardBatch(batch, None, order, has_padding).located()
    if only_slides(body) and layout.positions is not None and layout.bounds is None:
        given = packed_positions(plan, arguments, layout.positions)
        plan.positions = given.where(layout.is_token().all(), plan.positions)
    plan.is_causal = is_causal
    if step is not None:
        plan.cache, plan.ends = step.cache, layout.ends(order)
    return plan
