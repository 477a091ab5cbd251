"""The settings and options under which a new model has the form of an old one."""

import dataclasses
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.models import MODEL_DEFAULTS

from rllib_ext.errors import SettingError
from rllib_ext.models.encoder.axes import CATEGORIES, COUNTED, POOLED
from rllib_ext.models.model_keys import MODULE_DEFAULTS
from rllib_ext.models.options import OPTIONS_KEY, Options

from ..chosen import MISSING, choices_of, is_default, read, write
from ..refusals import algorithm_name, defaults_of
from .contents import Contents
from .matching import as_codes

#: What decides a backbone's form on both stacks, and by whether it is an RLModule, on one.
_KEYS = """fcnet_hiddens fcnet_activation use_lstm lstm_cell_size lstm_use_prev_action
lstm_use_prev_reward"""
_OWN_KEYS = {
    True: """fcnet_use_layernorm head_fcnet_hiddens head_fcnet_activation head_fcnet_use_layernorm
    log_std_clip_param fusionnet_hiddens fusionnet_activation""",
    False: "post_fcnet_hiddens post_fcnet_activation no_final_linear",
}
#: A model that has these can be written exactly into one that does not, but not the other way.
_SHARING = ("vf_share_layers", "free_log_std")
#: The options that name no field, since that may be gone.
_OPTIONS = "width position boards history attention_layers attention_heads mask_order agent_id"
#: No embedding is narrower.
_LEAST_CODE = 4


def settings_of(own: Contents, for_module: bool) -> dict[str, Any]:
    """Keys of a model's config, and options as `options.NAME`, for an RLModule or a ModelV2."""
    is_module = isinstance(own.model, RLModule)
    config = (MODULE_DEFAULTS if is_module else MODEL_DEFAULTS) | dict(own.model.model_config)
    found = {key: config[key] for key in _KEYS.split()}
    has_norms = config["fcnet_use_layernorm"] if is_module else own.model.network.options.layer_norm
    if is_module == for_module:
        found |= {key: config[key] for key in _OWN_KEYS[is_module].split()}
    else:
        later = config["head_fcnet_hiddens" if is_module else "post_fcnet_hiddens"]
        found["fcnet_hiddens"] = [*config["fcnet_hiddens"], *later]
    found["fcnet_use_layernorm" if for_module else "options.layer_norm"] = has_norms
    found["fcnet_hiddens"] = list(found["fcnet_hiddens"])
    return found | {key: False for key in _SHARING if not config[key]}


def options_of(own: Contents) -> dict[str, Any]:
    network = own.model.network
    found = {name: getattr(network.options, name) for name in _OPTIONS.split()}
    if not own.layers:  # Nothing has that width, so a first list may have the one chosen for it.
        del found["width"]
    return {f"options.{name}": value for name, value in (found | {"forms": _forms(own)}).items()}


def _forms(own: Contents) -> dict[str, str | int]:
    """The option that keeps each field encoded as it is, whatever becomes of its categories."""
    named, forms = own.named(), dict[str, str | int]()
    for name, segment in named.items():
        row = named.get(f"{name}[]")
        if segment.kind == COUNTED:
            forms[name] = "counted"
        elif segment.kind == POOLED and "[]" in name and row and row.kind == CATEGORIES:
            forms[name] = "pooled"
        elif segment.kind == CATEGORIES:
            width = int(as_codes(segment).cell_counts.max())
            forms |= {name: width} if width > _LEAST_CODE else {}
    if attention := own.model.network.attention:
        forms |= {entities.axis[0].name: "attending" for entities in attention.lists}
    return forms


def inherit(config: Any, sources: Sequence[Contents], options: Mapping[str, Any]) -> dict[str, Any]:
    """Set what the user has not, where all `sources` agree on it."""
    is_new, options = config.enable_rl_module_and_learner, dict(options)
    wanted = [settings_of(own, is_new) | options_of(own) for own in sources]
    forms = {name: form for own in wanted for name, form in own["options.forms"].items()}
    shared = {
        name: value
        for name, value in wanted[0].items()
        if all(own.get(name, MISSING) == value for own in wanted)
    }
    shared |= {"options.forms": forms} | ({"options.layer_norm": False} if is_new else {})
    chosen = choices_of(config).get("values", {})
    for name, value in shared.items():
        if name.startswith("options."):
            if _inherits_option(config, options, name, value):
                options[name.removeprefix("options.")] = chosen[name] = value
            continue
        setting = f"{'_model_config' if is_new else 'model'}.{name}"
        now = (MODULE_DEFAULTS | config.model_config if is_new else config.model)[name]
        if now != value and _is_open(config, setting):
            if dataclasses.is_dataclass(config._model_config):
                config._model_config = config.model_config
            write(config, setting, deepcopy(value))
            chosen[setting] = value
    return options


def _inherits_option(config: Any, options: Mapping[str, Any], name: str, value: Any) -> bool:
    key, chosen = name.removeprefix("options."), choices_of(config).get("values", {})
    is_new = config.enable_rl_module_and_learner
    written = (
        config.model_config.get(OPTIONS_KEY) if is_new else config.model["custom_model_config"]
    )
    if (given := {**(written or {}), **options}.get(key, chosen.get(name, MISSING))) is MISSING:
        return bool(value != getattr(Options(), key))
    return bool(given == chosen.get(name, MISSING))


def _is_open(config: Any, setting: str) -> bool:
    """Whether the user has left it alone."""
    if setting in choices_of(config).get("values", {}):
        return is_default(config, setting)
    value, is_new = read(vars(config), setting), config.enable_rl_module_and_learner
    if is_new and dataclasses.is_dataclass(config._model_config):
        return bool(value == MODULE_DEFAULTS[setting.partition(".")[2]])
    return bool(value == read(defaults_of(algorithm_name(config), is_new), setting))


def _differences(old: Contents, new: Contents) -> list[str]:
    is_module = isinstance(new.model, RLModule)
    wanted, given = settings_of(old, is_module), settings_of(new, is_module)
    return [
        f"{name!r} to {value!r}"
        for name, value in wanted.items()
        if name not in _SHARING and given[name] != value
    ]


def backbone_advice(old: Contents, new: Contents) -> str:
    if changes := _differences(old, new):
        return f"Set {', and '.join(changes)}."
    return "This API stack has no such backbone, so set 'enable_rl_module_and_learner' as it was."


def require_same_backbone_settings(old: Contents, new: Contents) -> None:
    """Where weights are matched by name, their shapes say nothing of activations."""
    if new.is_built_in and _differences(old, new):
        raise SettingError(f"Its backbone was another. {backbone_advice(old, new)}")
