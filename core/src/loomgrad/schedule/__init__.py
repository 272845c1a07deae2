"""Turns a tensor graph into kernels in running order, with their memory planned."""
