"""The cache for generation.

allocator   each sequence's length and pages, kept on the CPU
plan        a step's plan: tensors that say where its tokens are stored and what they read
planner     builds that plan from the allocator's state
transfer    copies it to the device
progress    notices a step that never ran, ran twice or is out of date
layer       one layer's memory
batch       a step bound to a layer's memory, which answers the batch protocol
saving      checks a saved cache before it is loaded
settings    reads a model's layers, ratios and dtypes
model       `Cache`, the cache of a whole model, which joins the others
"""
