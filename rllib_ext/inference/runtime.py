"""onnxruntime, kept quiet and on this machine."""

import os
import secrets
from pathlib import Path
from typing import Any

from rllib_ext.errors import FormatError, SettingError

# It reports usage to its makers unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

Source = str | os.PathLike[str] | bytes

_CUDA = "CUDAExecutionProvider"
_GPU_ADVICE = "Run `pip uninstall onnxruntime`, then `pip install onnxruntime-gpu[cuda,cudnn]`."


def new_session(model: bytes, threads: int, providers: list[Any] | None = None) -> Any:
    """`threads` of 0 leaves the number to onnxruntime."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Its errors arrive as exceptions anyway.
    options.enable_mem_pattern = False  # It would keep a plan for every number of rows ever seen.
    return onnxruntime.InferenceSession(model, options, providers or ["CPUExecutionProvider"])


def open_session(source: Source, device: str, threads: int, seed: int | None) -> Any:
    """From a file or its bytes. `seed` is for graphs that sample."""
    if device not in ("cpu", "gpu"):
        raise SettingError(f'device must be "cpu" or "gpu", not {device!r}.')
    if device == "gpu" and _CUDA not in onnxruntime.get_available_providers():
        raise SettingError(f'device="gpu" needs onnxruntime\'s CUDA provider. {_GPU_ADVICE}')
    if device == "gpu":
        onnxruntime.preload_dlls()  # CUDA and cuDNN from pip are on no search path.
    model = source if isinstance(source, bytes) else Path(source).read_bytes()
    # Unseeded sessions would all draw the same numbers.
    onnxruntime.set_seed(secrets.randbits(31) if seed is None else seed)
    try:
        session = new_session(
            model, threads, [(_CUDA, {"use_tf32": 0})] if device == "gpu" else None
        )
    except Exception as error:  # onnxruntime's errors share no base of their own.
        name = "The policy" if isinstance(source, bytes) else source
        raise FormatError(f"{name} is no whole ONNX model: {error}") from None
    if device == "gpu" and _CUDA not in session.get_providers():
        raise SettingError(f"onnxruntime could not start its CUDA provider. {_GPU_ADVICE}")
    session.disable_fallback()
    return session
