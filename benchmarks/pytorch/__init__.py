"""Unchanged PyTorch models under `torch.compile`, with our backend and with its default."""
