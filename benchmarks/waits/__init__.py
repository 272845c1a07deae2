"""What users wait for: a new length, a loop with no JIT, a cold start and a second start."""
