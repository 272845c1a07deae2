"""Templates that every backend shares. Each takes a classified kernel and a target."""
