"""The encoder's operations in torch, TensorFlow and ONNX. Nothing here needs Ray."""
