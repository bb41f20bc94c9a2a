"""Wherever Ctrl-C stops a change of a patched model's cache, the cache is right or refuses."""

import copy
import itertools
import sys

import pytest
import torch

from tests.support.hf_models import CACHE, assert_close, documents, patched, tiny_model
from tests.support.serving import SPARSE


def is_interrupted(change, cache, calls):
    """Runs `change(cache)`, and raises at the start of the Python call after so many."""
    counter = itertools.count()

    def trace(frame, *_):
        if "c128_inductor" in frame.f_code.co_filename and next(counter) == calls:
            raise KeyboardInterrupt

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        change(cache)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


CHANGES = {
    "reorder": (lambda x: x.reorder_cache(torch.tensor([1, 0])), lambda ids: ids.flip(0)),
    "crop": (lambda x: x.crop(-3), lambda ids: ids[:, :-3]),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_an_interrupted_change_is_made_whole_or_not_at_all_or_is_refused(name):
    (change, changed), plain = CHANGES[name], tiny_model(layer_types=[SPARSE], index_topk=64)
    model, (ids, new) = patched(plain), torch.stack(documents([32] * 2)).split([30, 2], dim=1)
    filled, refusals = model(ids)[CACHE], 0
    answers = [plain(torch.cat([x, new], 1)).logits[:, -2:] for x in (ids, changed(ids))]
    for calls in itertools.count():
        if not is_interrupted(change, cache := copy.deepcopy(filled), calls):
            break
        try:
            logits = model(new, **{CACHE: cache}).logits
        except RuntimeError as error:
            assert "was interrupted: reset it" in str(error)
            refusals += 1
            cache.reset()
            logits = model(torch.cat([ids, new], 1), **{CACHE: cache}).logits[:, -2:]
        assert_close(logits, min(answers, key=logits.dist))
    assert refusals
