"""Models for loomgrad. Import each from its own module.

This file imports nothing, since every loomgrad program loads `loomgrad_models.plugin`.
"""
