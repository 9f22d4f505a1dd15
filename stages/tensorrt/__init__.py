"""Feed-forward stages as ONNX graphs and TensorRT engines: export, build and run."""
