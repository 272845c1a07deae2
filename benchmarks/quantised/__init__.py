"""Decoding from GGUF files, beside llama.cpp."""
