"""Reverse-mode differentiation of tensor graphs."""
