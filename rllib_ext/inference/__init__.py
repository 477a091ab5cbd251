"""Runs exported policies on onnxruntime. Needs neither Ray, torch nor TensorFlow."""
