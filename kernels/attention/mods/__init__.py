"""A user's `score_mod` and `mask_mod`, with the soft cap and dropout, as code for the backends.

    nodes        the closed list of scalar ops, and expressions made of them
    program      what one pair of a query and a key computes, and its stored form
    derivative   reverse-mode differentiation of an expression
    torch        runs a program on a block of the `torch` backend
    listing      what the GPU kernels need of a program, as straight-line code
    captured     how the GPU kernels get the captured tensors, and sum their gradients
    cuda, triton that code in each language

`_functional/tracing/` makes the program from the user's functions.
"""
