"""A cache's saved form. It is checked in full, so that a refusal comes before any loading."""

import copy
from array import array
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from c128_inductor._cache.allocator import (
    PageAllocator,
    SequenceState,
    page_count,
    settled_pages,
)
from c128_inductor._cache.layer import counts_of
from c128_inductor._cache.progress import DAMAGED, Origin, writable

FORMAT = 2  # the version of what `state_dict` saves; format 1 has no counts
EXTRA_STATE = "_extra_state"  # its key in a `state_dict`


def extra_state(made_with: Any, allocator: PageAllocator, origin: Origin) -> dict[str, Any]:
    sequences = {
        slot: [x.length, x.min_length, {ratio: list(pages) for ratio, pages in x.pages.items()}]
        for slot, x in allocator.sequences.items()
    }
    return {
        "format": FORMAT,
        "made with": made_with,
        "sequences": sequences,
        "has uncounted": origin.has_uncounted,
    }


def check_description(state: Any, own: dict[str, Any]) -> None:
    """`state` is the extra state, and `own` describes the cache that would load it."""
    if not isinstance(state, Mapping) or "format" not in state:
        raise ValueError(f"the saved cache's {EXTRA_STATE} must be a dict with a format")
    if (version := state["format"]) not in (1, FORMAT):
        raise ValueError(f"this release reads caches of format 1 or {FORMAT}, got {version}")
    for name in "made with", "sequences":
        if not isinstance(state.get(name), Mapping):
            raise ValueError(f"the saved cache's {EXTRA_STATE} must hold the dict {name!r}")
    for name in {**own, **state["made with"]}:
        if own.get(name) != (saved := state["made with"].get(name)):
            raise ValueError(
                f"the saved cache must be made as this one is, but its {name} is {saved}, "
                f"not {own.get(name)}"
            )


def begin_loading(cache: Any, saved: dict[str, Any], is_shared: bool) -> dict[str, Tensor]:
    """Check all that `cache` is about to load, and return the counts to load for the saved ones.

    With `is_shared`, the cache will take the saved tensors themselves.
    """
    if EXTRA_STATE not in saved:
        raise ValueError(f"the saved cache lacks {EXTRA_STATE}")
    check_description(state := saved.pop(EXTRA_STATE), cache._description())
    lengths = read_allocator(state, cache._allocator).slot_lengths()
    saved = _read_buffers(state, saved, dict(cache.named_buffers()), lengths)

    origin, changed = cache._origin, cache._origin.changed
    origin.outdate(dict.fromkeys(range(len(lengths)), 0))
    if state["sequences"] == cache.get_extra_state()["sequences"]:
        origin.changed = changed  # a CUDA graph may replay the step that followed this snapshot
    names = filter(is_counts, saved)
    counts = {x: writable(saved[x]) if is_shared else saved[x].clone() for x in names}
    for x in counts.values():
        x[:, 2], x[:, 3] = origin.changed, 0
    if not is_shared:  # until each layer has loaded its own counts, after its pools
        cache._edit_counts(lambda x: x.fill_(DAMAGED))
    return counts


def finish_loading(cache: Any, _: Any) -> None:
    """Pools that are loaded with `assign` may be on another device, and the counts follow them."""
    for memory in cache._memories():
        device = next(iter(memory._pools().values())).device
        for name in memory._host_counts:
            memory._replace_counts(name, writable(getattr(memory, name).to(device)))


def _read_buffers(
    state: Mapping[str, Any], saved: dict[str, Any], own: dict[str, Tensor], lengths: list[int]
) -> dict[str, Tensor]:
    """The `saved` buffers, with counts that show every token if theirs do not."""
    names, whole = [*filter(is_counts, own)], counts_of(lengths)
    if state["format"] == 1:
        saved = saved | {name: whole.clone() for name in names}
    _check_buffers(saved, own)
    for name in names if state.get("has uncounted") else ():
        saved = saved | {name: whole.to(saved[name].device).where(saved[name] != DAMAGED, DAMAGED)}
    return saved


def is_counts(name: str) -> bool:
    return name.endswith("_counts")


def _check_buffers(saved: dict[str, Any], own: dict[str, Tensor]) -> None:
    for name in sorted(saved.keys() ^ own.keys()):
        raise ValueError(f"the saved cache {'lacks' if name in own else 'has an unknown'} {name}")
    for name, buffer in own.items():
        if (got := describe(saved[name])) != describe(buffer):
            raise ValueError(f"the saved cache's {name} must be {describe(buffer)}, got {got}")
        if saved[name].is_meta and not buffer.is_meta:
            raise ValueError(f"the saved cache's {name} must hold data, got a meta tensor")


def describe(x: Any) -> str:
    return f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__


def read_allocator(state: Mapping[str, Any], own: PageAllocator) -> PageAllocator:
    allocator = copy.copy(own)
    sequences = {slot: _sequence(slot, x, allocator) for slot, x in state["sequences"].items()}
    for ratio in allocator.ratios:
        users = Counter(page for x in sequences.values() for page in x.pages[ratio])
        for slot, sequence in sequences.items():
            pages = sequence.pages[ratio]
            written = pages[settled_pages(sequence, ratio) :]
            if len(set(pages)) < len(pages) or any(users[page] > 1 for page in written):
                raise ValueError(f"slot {slot} of the saved cache has a page that is used twice")
    allocator.rebuild(sequences, allocator.max_tokens)
    return allocator


def _sequence(slot: Any, saved: Any, allocator: PageAllocator) -> SequenceState:
    if slot not in range(allocator.max_sequences) or not isinstance(slot, int):
        last = allocator.max_sequences - 1
        raise ValueError(f"the saved cache's slots must be in 0..{last}, got {slot!r}")
    name = f"slot {slot} of the saved cache"
    if not isinstance(saved, list | tuple) or len(saved) != 3 or not _are_ints(saved[:2]):
        raise ValueError(f"{name} must be a length, a least length and pages")
    length, least, pages = saved
    if not max(length - allocator.max_rollback, 0) <= least <= length <= allocator.max_tokens:
        raise ValueError(f"{name} cannot have {length} tokens and roll back to {least}")
    if not isinstance(pages, Mapping) or pages.keys() != {*allocator.ratios}:
        raise ValueError(f"{name} must have pages for the ratios {allocator.ratios}")
    for ratio, numbers in pages.items():
        count, last = page_count(length, ratio), allocator.pools[ratio].size - 1
        if not _are_ints(numbers) or len(numbers) != count:
            raise ValueError(f"{name} must have a list of {count} pages at ratio {ratio}")
        for page in numbers:
            if not 1 <= page <= last:
                raise ValueError(f"{name} must have page numbers in 1..{last}, got {page}")
    return SequenceState(length, least, {x: array("i", pages[x]) for x in allocator.ratios})


def _are_ints(values: Any) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(x, int) for x in values)
