"""Evaluation: the two formats, run directories, shards, the Ray executor and latency."""
