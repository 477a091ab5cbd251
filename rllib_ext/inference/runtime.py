"""onnxruntime, kept quiet and on this machine."""

import os
from typing import Any

# It reports usage to its makers unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime


def new_session(model: bytes, threads: int, providers: list[Any] | None = None) -> Any:
    """`threads` of 0 leaves the number to onnxruntime."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Its errors arrive as exceptions anyway.
    options.enable_mem_pattern = False  # It would keep a plan for every number of rows ever seen.
    return onnxruntime.InferenceSession(model, options, providers or ["CPUExecutionProvider"])
