"""Files that an earlier release wrote still open. They are never written again."""

import torch

from c128_inductor._compat import flatten
from tests.support.harness import ROOT
from tests.support.serving import Server, Stack


def test_a_cache_of_format_1_and_its_planned_batch_carry_on():
    """The batch is what an exported decode step takes, and saves as its example."""
    stored = torch.load(ROOT / "tests" / "stored" / "cache-1.pt", weights_only=True)
    server = Server(Stack(), max_sequences=3, max_tokens=300, max_rollback=4)
    server.model.load_state_dict(stored["weights"])
    server.cache.load_state_dict(stored["cache"])
    server.tokens = stored["tokens"]
    assert server.cache.lengths == {0: 202, 1: 3, 2: 4}

    server.check({0: 2, 2: 1}, server.model(stored["x"], stored["batch"], cache=server.cache))
    assert flatten(stored["batch"])[1] == flatten(server.cache.extend([], [], pad_to=4))[1]
    server.rollback(0, 4)
    server.feed({0: 1, 1: 40, 2: 40})
