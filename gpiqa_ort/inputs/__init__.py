"""Resolve the models, items and runs that a command is given."""
