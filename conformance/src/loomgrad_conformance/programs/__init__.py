"""Random programs: generated from a seed, judged by the reference, and shrunk when they fail."""
