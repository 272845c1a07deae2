"""Contractions and attention on sm_90's warpgroup matrix unit, fed by its copy engine."""
