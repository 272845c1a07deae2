"""Rules that write what a target lacks in terms of what it has. Their context is the Target."""
