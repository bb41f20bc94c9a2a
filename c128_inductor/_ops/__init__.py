"""The ops of `torch.ops.c128`. Importing this package registers them all.

The inner ops take packed tensors and a table, and do not check their arguments. Exported programs
hold every op's schema, so a schema changes only by trailing arguments with defaults.
"""

from c128_inductor._ops import attention, composite, compressor, flops, helpers, indexer, planning

__all__ = ["attention", "composite", "compressor", "helpers", "indexer", "planning"]

flops.register_with_flop_counter()
