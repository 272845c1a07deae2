"""An OpenAI-compatible server.

This file imports nothing, since every loomgrad program loads `loomgrad_serve.plugin`.
"""
