"""Any of the models as an ONNX graph: for export, and for quick sampling while training."""
