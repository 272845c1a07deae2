"""Reverse-mode differentiation of tensor graphs."""

from loomgrad.uop.tensors import parameter

__all__ = ["parameter"]
