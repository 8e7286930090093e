"""Layer-by-layer comparison of ONNX graphs with transformers."""
