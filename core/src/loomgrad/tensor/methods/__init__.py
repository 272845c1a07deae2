"""The mixins that make up `Tensor`. They are siblings: each may call any of the others."""
