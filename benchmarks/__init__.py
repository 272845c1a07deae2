"""Times loomgrad beside PyTorch, JAX and NumPy. Run `python -m benchmarks --help`."""
