"""`loomgrad replay`: how a change has altered the kernels of a fixed set of models."""
