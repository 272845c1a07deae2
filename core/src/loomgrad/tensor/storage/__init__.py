"""Mutable storage over the immutable graph: versions, their history, and computing them."""
