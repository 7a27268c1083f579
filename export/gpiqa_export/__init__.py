"""Exports checkpoints to ONNX through Optimum. This is the only package that imports torch."""
