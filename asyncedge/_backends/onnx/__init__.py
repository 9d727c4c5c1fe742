"""The .onnx format and ONNX Runtime."""
