"""Plans each call of a patched model that has one of transformers' caches."""

import contextlib
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from c128_inductor._cache.allocator import Mark
from c128_inductor._cache.progress import to_device
from c128_inductor._cache.tensor_batch import NextTokens
from c128_inductor._cache.tensors import write_pages
from c128_inductor._compat import (
    anywhere,
    at_fixed_address,
    is_transformed,
    of_all_samples,
    version_of,
)
from c128_inductor.hf._cache_state import CacheState, Pending, Reused, power_of_two
from c128_inductor.hf._conversion import Conversion
from c128_inductor.hf._hidden import remarked
from c128_inductor.hf._plan import ForwardBatch
from c128_inductor.hf._sequences import TokenLayout
from c128_inductor.hf._tensor_step import TensorStep

_DOCUMENT_MARKS = ("position_ids", "seq_idx", "cu_seq_lens_q")
_SMALL_MASK = 1 << 14  # elements, which the host reads sooner than it launches kernels on them


class PagedCacheLayer(CacheState):
    """The first layer of such a cache."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "ends_in_padding" in state:  # release 0.1.0 took padding at one end of a row
            lengths = torch.tensor([*self.cache.lengths.values()], device="cpu")
            is_token = torch.arange(vars(self).pop("columns"), device="cpu") < lengths[:, None]
            self.is_token = is_token if vars(self).pop("ends_in_padding") else is_token.flip(1)
        self.is_token = self.is_token.cpu()  # whatever the `map_location`
        self._make_handle()

    def take_over(self, layers: list[Any], arguments: dict[str, Any]) -> None:
        """Copy the `layers` that an unpatched model filled. This call's mask has their padding."""
        rows, columns = len(layers[0].keys), int(layers[0].get_seq_length())
        is_token = _marks(self._layout(arguments, rows, columns), columns)[:, :columns]
        conversion = Conversion(layers, is_token)
        self.tensors, self.is_token = conversion.run([*self.cache._layer_numbers]), is_token
        # Only a layer that records, or one without a window, has more keys than its window needs.
        held = conversion.held_columns
        spare = columns if held >= columns else max(held + 1 - self.window, 0)
        self.droppable = spare if self.only_slides or self.record_past else 0
        self.follows_positions = self.only_slides
        self.counts_padding = self.only_slides and anywhere(~is_token)

    def plan_first(self, attentions: list[Any], arguments: dict[str, Any]) -> ForwardBatch:
        """The plan of the call that makes this cache. The host reads its marks only later."""
        self.configs = [x.config for x in sorted(attentions, key=lambda x: x.layer_idx)]
        layout, order = TokenLayout(arguments), [x.layer_idx for x in attentions]
        self._extend_reach(layout.columns, 0)
        is_token = layout.is_token()
        plan = ForwardBatch(None, TensorStep(None, order, is_token, self.reach))
        self.pending = Pending(plan, is_token, has_documents=layout.starts().sum(1) > 1)
        return plan

    def plan(self, arguments: dict[str, Any], order: list[int] | None) -> ForwardBatch:
        """The plan of a call: the one that it brings, if that is still to run, or a new one.

        A call that needs tensors gives the `order` of its `TensorStep`.
        """
        if (plan := self.planned(arguments, order is not None)) is not None:
            return plan
        self._check_whole()
        rows, columns = TokenLayout.main_input(arguments).shape[:2]
        if not rows or not columns:
            raise ValueError(f"a patched model needs at least one token, got [{rows}, {columns}]")
        is_token, droppable = self._read_tokens(arguments), 0
        if self.record_past:
            # A draft is the tokens whose logits are kept. Without entries a prompt may go as well.
            records_all = self.records_prompts or self.only_slides
            kept = None if records_all else arguments.get("logits_to_keep")
            droppable = min(kept, columns) if kept and isinstance(kept, int) else columns
        self._extend_reach(self.columns + columns, self.droppable + droppable)

        device = TokenLayout.main_input(arguments).device
        if order is None:
            plan, marks = self._paged_plan(is_token.numpy()[:, self.columns :])
        else:
            plan, marks = self._tensor_plan(is_token, order, device), None
        mask = arguments.get("attention_mask")
        given = mask, _version(mask), tuple(map(arguments.get, _DOCUMENT_MARKS))
        self.pending = Pending(plan, is_token, (rows, columns), droppable, *given, marks)
        if self.columns == 0:
            self._choose_positions(is_token)
        plan.follows_positions = self.follows_positions
        if self.hidden:
            shifts = self.hidden.shifts(self.is_token).to(device)
            plan.shifts = plan.pack(shifts[:, None].expand(rows, columns))
        if self.counts_padding:
            plan.default_positions = torch.arange(self.columns, is_token.shape[1], device=device)
        return plan

    def planned(self, arguments: dict[str, Any], needs_tensors: bool) -> ForwardBatch | None:
        """The plan that was made ahead for such a call, unless it has begun or been taken back."""
        pending, mask = self.pending, arguments.get("attention_mask")
        if pending is None or pending.plan.has_started or arguments.get("c128_plan") is None:
            return None
        step, fits = pending.plan.cache, not needs_tensors
        if isinstance(step, TensorStep):
            fits = needs_tensors and step.has_gradients == torch.is_grad_enabled()
        rows, columns = TokenLayout.main_input(arguments).shape[:2]
        if not fits or pending.shape != (rows, columns):
            return None
        if torch.compiler.is_compiling():
            pairs = zip(_DOCUMENT_MARKS, pending.document_marks, strict=True)
            is_same = columns == 1 or all(arguments.get(name) is x for name, x in pairs)
            return pending.plan if is_same and mask is pending.mask else None
        if pending.plan is not arguments["c128_plan"]:
            return None
        if columns > 1 and self._layout(arguments, *self.is_token.shape).has_documents():
            return None
        if mask is pending.mask and (mask is None or pending.mask_version == _version(mask) >= 0):
            return pending.plan
        is_token = _marks(self._layout(arguments, *self.is_token.shape), self.columns)
        return pending.plan if _are_equal(is_token, pending.is_token) else None

    def _paged_plan(self, is_new: NDArray[np.bool_]) -> tuple[ForwardBatch, list[Mark | None]]:
        (rows, columns), cache = is_new.shape, self.cache
        self._make_room(rows, self.columns + columns)
        if self.tensors is not None:
            write_pages(self.tensors, cache)
        key = cache._allocator, cache._layer_numbers, rows, torch.is_inference_mode_enabled()
        if self.reused is None or self.reused.key != key:
            memories = {x.layer_idx: cache[x]._resizable() for x in cache._layer_numbers}
            self.reused = Reused(key, memories)
            self._make_handle()

        counts, packed, reused = is_new.sum(1).tolist(), None, self.reused
        if has_padding := sum(counts) < rows * columns:
            device = cast(Any, cache.layers[0]).window.device
            packed = to_device(torch.from_numpy(np.flatnonzero(is_new)), device)
        # A prompt goes to the training kernel, so that a short one needs no graph of its own.
        is_prompt = self.columns == 0 and columns > 1
        is_decode = self.is_compileable and columns == 1 and not has_padding
        pad_to, out = None if has_padding else rows * columns, reused.decodes if is_decode else None
        batch, marks = cache._extend(range(rows), counts, pad_to, out=out, all_long=is_prompt)
        if is_decode and out is None:
            reused.decodes = batch
            for x in batch._tensors():
                at_fixed_address(x)
        return ForwardBatch(batch, reused.memories, packed, has_padding), marks

    def _tensor_plan(
        self, is_token: Tensor, order: list[int], device: torch.device
    ) -> ForwardBatch:
        past = self._as_tensors() if self.columns else None
        step = TensorStep(past, order, is_token, self.reach)
        if past is None:
            return ForwardBatch(None, step)
        is_new = is_token[:, self.columns :]
        return tensor_plan(step, is_new.to(device), anywhere(~is_new))

    def _layout(self, arguments: dict[str, Any], rows: int, columns: int) -> TokenLayout:
        """That of a call which goes on from so many rows and columns."""
        mask = arguments.get("attention_mask")
        if isinstance(mask, Tensor) and mask.numel() <= _SMALL_MASK:
            mask = mask.cpu()
        layout = TokenLayout(arguments | {"attention_mask": mask}, columns)
        if columns and rows != layout.rows:
            raise ValueError(f"the cache holds {rows} rows, and the batch {layout.rows}")
        return layout

    def _read_tokens(self, arguments: dict[str, Any]) -> Tensor:
        """`is_token` with this call's columns."""
        layout = self._layout(arguments, *self.is_token.shape)
        if layout.columns > 1 and layout.has_documents():
            self._check_jumps(layout)
        is_token = _marks(layout, self.columns)
        if self.columns and not _are_equal(earlier := is_token[:, : self.columns], self.is_token):
            self._obey(earlier)
        return is_token

    def _obey(self, is_marked: Tensor) -> None:
        """Follow a mask that does not mark the cached columns as before.

        A batch of drafts is rejected by hiding them, since `crop` takes one count for all rows.
        """
        is_token = self.is_token
        is_moved = _are_equal(is_marked, is_token.sort(1).values)  # all the padding is on the left
        is_kept = is_token & (is_token.cumsum(1) <= is_marked.sum(1, keepdim=True))
        with contextlib.suppress(ValueError):
            if self.only_slides and (self.hidden or not is_moved):
                sizes = self.window, min(self.window + self.reach, self.columns)
                found = remarked(self._as_tensors(), self.hidden, is_token, is_marked, *sizes)
                with self._changing():
                    (self.tensors, self.hidden), self.is_token = found, is_marked
                return
            if _are_equal(is_marked, is_kept):
                return self._keep(is_marked)
        if is_moved and not (self.hidden and anywhere(self.hidden.shifts(is_token))):
            self.hidden = None
            return
        counts, marked, differs = map(of_all_samples, (is_token, is_marked, is_marked != is_token))
        raise ValueError(
            f"attention_mask must mark the {counts.sum(-1).tolist()} tokens that the cache holds, "
            f"got {marked.sum(-1).tolist()} and a first difference at "
            f"{differs.nonzero()[0].tolist()}: it may hide only a row's latest tokens, as many as "
            "crop could drop, or with only sliding layers hide and show any keys that are held"
        )

    def _check_jumps(self, layout: TokenLayout) -> None:
        """A row seems to hold several sequences. It may be one, whose `position_ids` skip ahead."""
        if not layout.has_jump():
            raise ValueError("packed documents cannot go into a cache: pass use_cache=False")
        if not (self.columns and self.follows_positions) or layout.has_documents(jumps=False):
            raise ValueError(
                "position_ids jump within a row, which starts another document, and packed "
                "documents cannot go into a cache: pass use_cache=False, or positions that go up "
                "by one"
            )

    def _extend_reach(self, columns: int, droppable: int) -> None:
        if self.only_slides:  # transformers can then crop whatever it still has the keys for
            droppable = columns if self.keeps_all else droppable + self.window
        self.reach = max(self.reach, power_of_two(droppable))


def tensor_plan(step: TensorStep, is_new: Tensor, has_padding: bool) -> ForwardBatch:
    """The plan of a call that continues tensors. Each row's padding is packed after its tokens."""
    assert step.past is not None
    lengths, packed = step.past.lengths.to(is_new.device), None
    batch = NextTokens(lengths, is_new.sum(1), is_new.shape[1])
    if has_padding:
        packed = ((~is_new).byte().argsort(stable=True) + batch.offsets[:-1, None]).flatten()
    return ForwardBatch(batch, step, packed, has_padding)


def _version(mask: Any) -> int:
    """It grows with each write, or is -1 where PyTorch does not count those."""
    return version_of(mask) if isinstance(mask, Tensor) and not mask.is_inference() else -1


def _marks(layout: TokenLayout, past: int) -> Tensor:
    """`[B, past + T]` on the CPU: false where the call's mask has padding."""
    if layout.mask is None:
        return torch.ones(layout.rows, past + layout.columns, dtype=torch.bool, device="cpu")
    return layout.mask.ne(0).cpu()


def _are_equal(x: Any, y: Any) -> bool:
    if not (isinstance(x, Tensor) and isinstance(y, Tensor) and x.shape == y.shape):
        return False
    y = y.to(x.device)
    return not anywhere(x != y) if is_transformed() else torch.equal(x, y)
