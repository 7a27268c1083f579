"""Passes that produce the custom operators of the packed engine."""
