"""Kernel templates that all backends share. Each takes a classified kernel and a target."""
