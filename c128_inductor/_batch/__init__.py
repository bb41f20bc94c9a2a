"""A batch: its three forms, its table, and a rank's slice of it."""

import functools

from c128_inductor._old_names import find_moved

__getattr__ = functools.partial(find_moved, __name__)  # pickles name `_batch.Batch`
