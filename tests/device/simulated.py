"""A torch device that computes on the CPU, but keeps a GPU's rules.

Its tensors cannot be mixed with the host's or read as numpy arrays, and RLlib takes its GPU
branches for it. It shows nothing of CUDA's own kernels, memory or speed. It cannot be uninstalled.
"""

from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("simulated")
aten, DEVICE = torch.ops.aten, torch.device("simulated:0")
#: "kernels", "uploads", and "waits" of the host for an answer.
counts = Counter()

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_READING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.bincount}


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        made = cls._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        made.host = host
        return made

    def __repr__(self):
        return f"DeviceTensor({self.host})"

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("A device's tensor cannot be read as a numpy array.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        leaves = kwargs.get("device", DEVICE).type == "cpu"
        _account(function, args, kwargs, leaves)
        own_args, own_kwargs = tree_map_only(cls, lambda tensor: tensor.host, (args, kwargs))
        if "device" in kwargs:
            own_kwargs["device"] = "cpu"
        result = function(*own_args, **own_kwargs)
        if function.overloadpacket is aten.copy_:
            return args[0]
        if leaves or result is None:
            return result
        # A view is an inference tensor only if its base is one.
        with torch.inference_mode(args[0].is_inference()) if function.is_view else nullcontext():
            result = tree_map_only(torch.Tensor, cls, result)
        return return_and_correct_aliasing(function, args, kwargs, result)


def _account(function, args, kwargs, leaves):
    kind = function.overloadpacket
    if kind is aten.copy_:
        counts["uploads"] += not isinstance(args[1], DeviceTensor)
        counts["waits"] += not isinstance(args[0], DeviceTensor)
        return
    masks = kind in _INDEXING and any(i is not None and i.dtype is torch.bool for i in args[1])
    sizes = function is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
    counts["waits"] += leaves or masks or sizes or kind in _READING
    counts["kernels"] += not function.is_view
    operands = (args[0], args[2:]) if kind in _INDEXING else (args, kwargs)
    for tensor in tree_leaves(operands):
        if isinstance(tensor, torch.Tensor) and not isinstance(tensor, DeviceTensor):
            assert not tensor.ndim, f"{function} got tensors of both the host and the device."


def _factory(function):
    return lambda *args, **kwargs: DeviceTensor(function(*args, **kwargs | {"device": "cpu"}))


_kernels = torch.library.Library("aten", "IMPL")
for _function in (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.eye.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
):
    _kernels.impl(_function, _factory(_function), "PrivateUse1")


def _upload(source, target, non_blocking=False):
    target.host.copy_(source)
    return target


def _on_the_host(function):
    """For an operation that torch would take apart into kernels that only a GPU has."""

    def run(*args):
        _account(function, args, {}, leaves=False)
        results = function(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args))
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), results)

    return run


_kernels.impl(aten._copy_from.default, _upload, "PrivateUse1")
_kernels.impl(aten.lstm.input, _on_the_host(aten.lstm.input), "AutogradPrivateUse1")


class _TorchWithOneGpu:
    cuda = SimpleNamespace(device_count=lambda: 1, device=nullcontext, is_available=lambda: False)

    def device(self, name):
        return DEVICE if name.startswith("cuda") else torch.device(name)

    def __getattr__(self, name):
        return getattr(torch, name)


def offer_to_rllib(patch):
    """Wherever a config asks for a GPU. `patch` is pytest's `monkeypatch`."""
    for module in ("policy.torch_policy_v2", "evaluation.rollout_worker"):
        patch.setattr(f"ray.rllib.{module}.torch", _TorchWithOneGpu())
    for module, setting in (
        ("core.learner.torch.torch_learner", "num_gpus_per_learner"),
        ("env.single_agent_env_runner", "num_gpus_per_env_runner"),
    ):
        patch.setattr(
            f"ray.rllib.{module}.get_device",
            lambda config, _, name=setting: DEVICE if config[name] else torch.device("cpu"),
        )
    patch.setattr("rllib_ext.models.backends.torch_resident.RESIDENT_ON", {DEVICE.type})
