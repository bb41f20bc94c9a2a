"""The cache for generation.

books   which pages each sequence holds, on the host
step    where one call's tokens go, as tensors for the device
layer   one layer's memory, and the functions' work on it
model   `Cache`, which joins them
"""
