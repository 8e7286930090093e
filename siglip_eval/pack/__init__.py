"""Model packaging: ONNX export, quantization, parity checks, quality gate and Hub upload."""
