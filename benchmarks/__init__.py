"""Times the ops and the layer beside their peers. Run `python -m benchmarks --help`."""
