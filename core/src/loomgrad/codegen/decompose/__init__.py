"""Rules that decompose what a target lacks into what it has. Their context is the Target."""
