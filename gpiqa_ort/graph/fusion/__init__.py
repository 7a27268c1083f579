"""Passes that produce stock ONNX Runtime operators. The exporter runs them too."""
