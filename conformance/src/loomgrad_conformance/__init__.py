"""The conformance suite of loomgrad. `loomgrad_conformance.runner` runs it from Python.

Every loomgrad program imports this package for its commands, so it imports nothing itself.
"""
