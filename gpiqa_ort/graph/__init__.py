"""ONNX graph rewriting. `pipeline` lists the passes in order."""
