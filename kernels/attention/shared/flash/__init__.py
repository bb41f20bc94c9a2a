"""One set of Triton kernels for compressed, sparse, jagged and decode attention.

An op describes its queries and its sets of keys with the tuples of `arguments.py`, and runs the
kernels through `launch.py`.
"""
