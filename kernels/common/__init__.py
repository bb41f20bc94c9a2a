"""What the kernels of every family share: the table, the pages and Hopper's building blocks."""
