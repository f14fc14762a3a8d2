"""Times jax_sgmm beside other grouped matmuls. Run `python -m benchmarks --help`."""
