"""Writes a policy as one ONNX file, with what a port needs beside it."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import onnx
import torch

from rllib_ext.errors import SettingError, suggestion
from rllib_ext.inference.exported import EXPORT_VERSION, METADATA_KEY, ExportedPolicy
from rllib_ext.inference.porting import schema_of, to_json
from rllib_ext.inference.unity_guide import guide, setup_of
from rllib_ext.ragged.schema import to_schema

from .graph.actions import add_actions
from .graph.checking import Live, check_export, check_unity
from .graph.layers import UnknownLayer
from .graph.policy import policy_graph
from .graph.tracing import traced_graph
from .graph.unity import unity_graph
from .own_models import network_in
from .trained import Source, Trained

FORMATS = ("onnx", "unity")


def export(
    source: Source,
    path: str | os.PathLike[str],
    *,
    policy_id: str | None = None,
    format: Literal["onnx", "unity"] = "onnx",
    max_lengths: int | Mapping[str, int] | None = None,
    mask_input: bool = False,
) -> Path:
    """Write a policy as one ONNX file, after checking the file against the live model.

    Beside `policy.onnx` comes `policy.onnx.json`, with its schema and a few sample cases. For
    Unity, `policy.onnx.md` also says which sensors and Behavior Parameters to set up.

    Args:
        source: A live `Algorithm`, a checkpoint, a run's folder, or the result of `algo.save()`.
        path: Where to write. A failure leaves it as it was.
        policy_id: Which policy, if several are trained.
        format: "onnx" for `ModelRunner` and any ONNX runtime, or "unity" for the model of a
            behaviour in Unity ML-Agents.
        max_lengths: For Unity, which pads lists: the most rows of each list, by its dotted name,
            or one number for all that declare no maximum.
        mask_input: Whether the file needs the input `forbidden`, so that its finished actions
            obey a mask that is not in the observation. A `ModelRunner` does so without it.

    Returns:
        `path`.

    Raises:
        SettingError: If the model or its spaces cannot be exported. The message names the part.

    Example:
        >>> from rllib_ext import default_config
        >>> algo = default_config("CartPole-v1").build_algo()
        >>> export(algo, "policy.onnx").name
        'policy.onnx'
        >>> algo.stop()
    """
    if format not in FORMATS:
        raise SettingError(f"There is no format {format!r}. {suggestion(format, FORMATS)}")
    if format != "unity" and max_lengths is not None:
        raise SettingError("max_lengths is for the format 'unity'. No other pads its lists.")
    trained, path = Trained(source), Path(path)
    policy = trained.policy(trained.policy_id(policy_id))
    with trained.stack.unchanging(policy):
        exporter = _Exporter(trained, policy)
        if mask_input and not exporter.network.actions.has_choices:
            raise SettingError("mask_input needs an action with a fixed number of choices.")
        is_unity = format == "unity"
        files = (
            exporter.for_unity(path.name, max_lengths) if is_unity else exporter.plain(mask_input)
        )
    _write_whole(path, files)
    return path


class _Exporter:
    """Makes the files of one policy, by what their names add to that of the model."""

    def __init__(self, trained: Trained, policy: Any) -> None:
        self.config = trained.config
        sampler = trained.sampler(policy, explore=False, compiled=False)
        self.model, distribution, self.session = trained.stack.exportable(policy, self.config)
        name = type(self.model).__name__
        if (network := network_in(self.model)) is None:
            raise SettingError(f"{name} ran on RLlib's own sampler, so it has no export.")
        if distribution is None:
            raise UnknownLayer("An action distribution of your own")
        self.network, self.normalize = network, bool(sampler.normalize_actions)
        self.live = Live(sampler, network.layout, distribution, name)

    def plain(self, mask_input: bool) -> dict[str, bytes]:
        network, distribution, model = self.network, self.live.distribution, self._graph()
        add_actions(model, network.choices, distribution, self.normalize, mask_input)
        is_named = isinstance(self.config.env, str) and not self.config.env_config
        description = {
            "format_version": EXPORT_VERSION,
            "observations": network.layout.schema(),
            "actions": to_schema(network.actions.root),
            "action_mask_key": network.options.action_mask_key,
            "history": network.options.history,
            "agents": network.steps.agents,
            "mask_order": network.options.mask_order,
            "scales_open_boxes": network.actions.scales_open_boxes,
            "distribution": distribution,
            "normalize_actions": self.normalize,
            "env": self.config.env if is_named else None,
        }
        onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(description)})
        data = bytes(model.SerializeToString())
        check_export(data, self.live)
        schema = schema_of(ExportedPolicy.load(data), model.opset_import[0].version)
        return {".json": to_json(schema).encode(), "": data}

    def _graph(self) -> onnx.ModelProto:
        model = self.model
        try:
            graph = policy_graph(model, for_sampling=False, session=self.session)
            return graph.ops.model(frozen=True)
        except UnknownLayer:
            if not isinstance(model, torch.nn.Module) or not getattr(model, "reads_rows", True):
                raise
        return traced_graph(model, gives_q_values=self.live.distribution == "greedy")

    def for_unity(self, name: str, max_lengths: int | Mapping[str, int] | None) -> dict[str, bytes]:
        try:
            graph = unity_graph(
                self.model, self.session, self.live.distribution, self.normalize, max_lengths
            )
        except UnknownLayer as error:
            raise SettingError(
                f"{error.layer} has no export for Unity, which takes a built-in model, or a torch "
                "model around an EntityEncoder. Either can learn from this policy by `imitate`."
            ) from None
        cases = check_unity(graph, self.live)
        del graph.model.graph.output[-1], graph.model.graph.node[-1]
        opset, agents = graph.model.opset_import[0].version, self.network.steps.agents
        setup = setup_of(graph.plan, graph.actions, agents, graph.memory_size, opset)
        return {
            ".json": to_json(setup | {"cases": cases}).encode(),
            ".md": guide(setup, name).encode(),
            "": graph.model.SerializeToString(),
        }


def _write_whole(path: Path, files: Mapping[str, bytes]) -> None:
    """Nothing is replaced until all are written."""
    if path.is_dir():
        raise SettingError(f"{path} is a folder. Name the file to write, such as policy.onnx.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        drafts = [Path(folder, path.name + ending) for ending in files]
        for draft, data in zip(drafts, files.values(), strict=True):
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        for draft in drafts:
            draft.replace(path.with_name(draft.name))
