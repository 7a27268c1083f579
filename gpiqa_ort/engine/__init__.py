"""Scoring and generation on token ids, independent of the benchmark."""
