"""The conformance suite of loomgrad."""
