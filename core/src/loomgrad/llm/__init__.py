"""Import paths of tinygrad 0.14."""
