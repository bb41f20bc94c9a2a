"""Plans each call of a patched model that has one of transformers' caches."""

from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from c128_inductor._cache.allocator import Mark
from c128_inductor._cache.progress import to_device
from c128_inductor._cache.tensor_batch import NextTokens
from c128_inductor._cache.tensors import refuse_where, write_pages
from c128_inductor._compat import (
    anywhere,
    as_text,
    at_fixed_address,
    fail,
    forbids_graph_breaks,
    is_transformed,
    version_of,
)
from c128_inductor.hf._cache_state import (
    CacheState,
    Pending,
    Reused,
    everywhere,
    on_cpu,
    power_of_two,
)
from c128_inductor.hf._conversion import Conversion
from c128_inductor.hf._hidden import remarked
from c128_inductor.hf._page_copy import copy_of_pages
from c128_inductor.hf._plan import ForwardBatch
from c128_inductor.hf._sequences import TokenLayout
from c128_inductor.hf._tensor_step import TensorStep

_DOCUMENT_MARKS = ("position_ids", "seq_idx", "cu_seq_lens_q")
_DOCUMENTS = "packed documents cannot go into a cache: pass use_cache=False"
_JUMP = (
    "position_ids jump within a row, which starts another document, and packed documents cannot go "
    "into a cache: pass use_cache=False, or positions that go up by one"
)
_NEEDS_MASK = "attention_mask must mark the tokens that the cache holds, since it has padding"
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

    def take_over(
        self, layers: list[Any], attentions: list[Any], arguments: dict[str, Any]
    ) -> None:
        """Copy the `layers` that an unpatched model filled. This call's mask has their padding."""
        rows, columns = len(layers[0].keys), int(layers[0].get_seq_length())
        is_token = _marks(self._layout(arguments, rows, columns), columns)[:, :columns]
        self.follows_positions = self.only_slides
        self.counts_padding = self.only_slides and everywhere(is_token) ^ True
        if self.only_slides:  # the padding has keys too, so the mask can hide it like any token
            is_token = on_cpu(torch.ones_like(is_token))
        conversion = Conversion(layers, is_token)
        self.tensors, self.is_token = conversion.run(attentions), is_token
        # Only a layer that records, or one without a window, has more keys than its window needs.
        held = conversion.held_columns
        spare = columns if held >= columns else max(held + 1 - self.window, 0)
        self.droppable = spare if self.only_slides or self.record_past else 0
        self._extend_reach(columns, self.droppable)

    def plan_first(self, arguments: dict[str, Any], order: list[int]) -> ForwardBatch:
        """The plan of the call that makes this cache. The host reads its marks only later."""
        layout = TokenLayout(arguments)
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
            got = as_text(rows, columns)
            fail(ValueError, f"a patched model needs at least one token, got [{got}]")
        is_token, droppable = self._read_tokens(arguments), 0
        if self.record_past:
            # A draft is the tokens whose logits are kept. Without entries a prompt may go as well.
            records_all = self.records_prompts or self.only_slides
            kept = None if records_all else arguments.get("logits_to_keep")
            droppable = min(kept, columns) if kept and isinstance(kept, int) else columns
        self._extend_reach(self.columns + columns, self.droppable + droppable)

        device, mask = TokenLayout.main_input(arguments).device, arguments.get("attention_mask")
        if order is None:
            plan, marks = self._paged_plan(is_token.numpy()[:, self.columns :])
        else:
            plan, marks = self._tensor_plan(is_token, order, device, mask is not None), None
        if forbids_graph_breaks():  # it runs at once, so nothing will ask whether it was `planned`
            self.pending = Pending(plan, is_token, droppable=droppable)
        else:
            given = mask, _version(mask), tuple(map(arguments.get, _DOCUMENT_MARKS))
            self.pending = Pending(plan, is_token, (rows, columns), droppable, *given, marks)
        if self.columns == 0:
            self._choose_positions(is_token)
        if self.only_slides or self.hidden:
            self._add_positions(plan, rows, columns, device)
        return plan

    def _add_positions(
        self, plan: ForwardBatch, rows: int, columns: int, device: torch.device
    ) -> None:
        flags = self.follows_positions, self.counts_padding
        plan.follows_positions, plan.counts_padding = (
            flags if forbids_graph_breaks() else map(bool, flags)
        )
        if plan.counts_padding is not False:
            plan.columns = torch.arange(self.columns, self.columns + columns, device=device)
        shifts = None if self.hidden is None else self.hidden.shifts(self.is_token)
        if shifts is not None and everywhere(shifts == 0) is not True:
            plan.shifts = plan.pack(shifts.to(device)[:, None].expand(rows, columns))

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
        self, is_token: Tensor, order: list[int], device: torch.device, has_mask: bool
    ) -> ForwardBatch:
        past = self._as_tensors() if self.columns else None
        step = TensorStep(past, order, is_token, self.reach)
        if past is None:
            return ForwardBatch(None, step)
        is_new = is_token[:, self.columns :]
        has_padding = has_mask and everywhere(is_new) is not True
        is_new, packed = is_new.to(device), None
        batch = NextTokens(past.lengths.to(device), is_new.sum(1), is_new.shape[1])
        if has_padding:  # each row's is packed after its tokens
            packed = ((~is_new).byte().argsort(stable=True) + batch.offsets[:-1, None]).flatten()
        return ForwardBatch(batch, step, packed, has_padding)

    def _layout(self, arguments: dict[str, Any], rows: int, columns: int) -> TokenLayout:
        """That of a call which goes on from so many rows and columns."""
        mask = arguments.get("attention_mask")
        if isinstance(mask, Tensor) and not forbids_graph_breaks() and mask.numel() <= _SMALL_MASK:
            mask = mask.cpu()
        layout = TokenLayout(arguments | {"attention_mask": mask}, columns)
        if columns and rows != layout.rows:
            held, got = as_text(rows), as_text(layout.rows)
            fail(ValueError, f"the cache holds {held} rows, and the batch {got}")
        return layout

    def _read_tokens(self, arguments: dict[str, Any]) -> Tensor:
        """`is_token` with this call's columns."""
        layout = self._layout(arguments, *self.is_token.shape)
        is_traced = forbids_graph_breaks()
        if layout.columns > 1 and (is_traced or layout.has_documents()):
            self._check_documents(layout)
        is_token = _marks(layout, self.columns)
        if not self.columns:
            return is_token
        earlier = is_token[:, : self.columns]
        if is_traced and layout.mask is None and self.hidden is None and not self.only_slides:
            refuse_where(~self.is_token, _NEEDS_MASK)  # this saves gathering the same rows
        elif is_traced or not _are_equal(earlier, self.is_token):
            self._obey(earlier)
        return is_token

    def _obey(self, is_marked: Tensor) -> None:
        """Follow a mask that may not mark the cached columns as before.

        A batch of drafts is rejected by hiding them, since `crop` takes one count for all rows.
        That copies no entries.
        """
        is_token = self.is_token
        is_rollback = self._uses_pages() and not self.only_slides
        if is_rollback:
            is_kept = is_token & (is_token.cumsum(1) <= is_marked.sum(1, keepdim=True))
            is_rollback = torch.equal(is_marked, is_kept)
        before = copy_of_pages(self, 0) if is_rollback else self._as_tensors()
        found = remarked(before, self.hidden, is_token, is_marked, self.layer_configs(), self.reach)
        if found is None:
            self.hidden = None
        elif is_rollback:
            self._keep(is_marked)
            self.hidden = found[1]
        else:
            with self._changing():
                (self.tensors, self.hidden), self.is_token = found, is_marked

    def _check_documents(self, layout: TokenLayout) -> None:
        """A row that seems to hold several sequences may be one whose `position_ids` skip ahead."""
        jumps = layout.jumps()
        refuse_where((layout.starts() & ~jumps).sum(1) > 1, _DOCUMENTS)
        refuse_where(jumps.cpu() > (self.follows_positions if self.columns else False), _JUMP)

    def _extend_reach(self, columns: int, droppable: int) -> None:
        if self.only_slides:  # transformers can then crop whatever it still has the keys for
            droppable = columns if self.keeps_all else droppable + self.window
        else:  # and it can hide any of the latest tokens until it drops a key
            droppable = max(droppable, self.window)
        # Each new size copies the pages' rings. Tensors are copied at every step in any case.
        is_traced = torch.compiler.is_compiling()
        self.reach = max(self.reach, droppable if is_traced else power_of_two(droppable))


def _version(mask: Any) -> int:
    """It grows with each write, or is -1 where PyTorch does not count those."""
    return version_of(mask) if isinstance(mask, Tensor) and not mask.is_inference() else -1


def _marks(layout: TokenLayout, past: int) -> Tensor:
    """`[B, past + T]` on the CPU: false where the call's mask has padding."""
    if layout.mask is None:
        size = layout.rows, past + layout.columns
        return on_cpu(torch.ones(size, dtype=torch.bool, device="cpu"))
    return on_cpu(layout.mask.ne(0))


def _are_equal(x: Any, y: Any) -> bool:
    if not (isinstance(x, Tensor) and isinstance(y, Tensor) and x.shape == y.shape):
        return False
    y = y.to(x.device)
    return not anywhere(x != y) if is_transformed() else torch.equal(x, y)
