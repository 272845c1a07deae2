"""Whole models beside their peers. Run `python -m benchmarks.end_to_end --help`."""
