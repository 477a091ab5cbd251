"""What two models must have in common for the new one to act as the old, beyond their shapes."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ray.rllib.utils.spaces.space_utils import get_original_space

from rllib_ext.actions import StructuredChoices
from rllib_ext.actions.choosers import Chooser, Each, Group, Point, Single
from rllib_ext.actions.layout import STRUCTURED
from rllib_ext.errors import SettingError
from rllib_ext.models.encoder.axes import COUNTED, POOLED
from rllib_ext.models.encoder.network import EncoderNetwork
from rllib_ext.models.q_modules import EntitySACModule
from rllib_ext.ragged.paths import column_name

from .backbones import OUTPUTS
from .contents import Contents

_SEEN_EACH = "The ForEach that {} sees"


class Fact(NamedTuple):
    what: str
    value: Any
    advice: str = "Set it as it was."
    #: Takes the old value and the new.
    allows: Callable[[Any, Any], bool] = operator.eq


def require_agreement(old: Contents, new: Contents, renamed: Callable[[str], str]) -> None:
    """Of the facts that both have. `renamed` gives the new model's names for the old one's."""
    before = {renamed(own.what): own.value for own in _facts(old)}
    for what, value, advice, allows in _facts(new):
        if what in before and not allows(was := _renamed(before[what], renamed), value):
            raise SettingError(f"{what} was {_shown(was)}, and is {_shown(value)}. {advice}")
    fields = old.named()
    for name, own in new.named().items():
        if name in fields and (kind := fields[name].kind) != own.kind:
            advice = "Declare it as it was, or give it a new name."
            if {kind, own.kind} == {COUNTED, POOLED}:
                form = "counted" if kind == COUNTED else "pooled"
                advice = f"Set the option forms to {{{name!r}: {form!r}}}."
            raise SettingError(f"{name} was {kind}, and is {own.kind}. {advice}")


def _renamed(value: Any, renamed: Callable[[str], str]) -> Any:
    if isinstance(value, set):
        return set(map(renamed, value))
    return renamed(value) if isinstance(value, str) else value


def _shown(value: Any) -> str:
    return str(sorted(value) if isinstance(value, set) else value)


def _facts(own: Contents) -> Iterator[Fact]:
    model = own.model
    kind = "the entity model" if own.is_built_in else "a model of your own"
    framework = "torch" if own.is_torch else "TensorFlow"
    yield Fact(
        "The model",
        kind if own.backbone else f"{kind} in {framework}, with layers that are matched by name",
        "Set 'custom_model' or 'rl_module_spec', and 'framework', as they were.",
    )
    for place, network in own.networks.items():
        if isinstance(network, EncoderNetwork):
            yield from _of_encoder(network, f" of {place}" if place else "")
    if not own.is_built_in:  # Shapes say nothing of these.
        config = model.model_config or {}
        for name, value in (config if isinstance(config, dict) else vars(config)).items():
            if "activation" in name and isinstance(value, str):
                yield Fact(f"The setting {name!r}", value)
    if not own.features:
        space = model.obs_space if hasattr(model, "obs_space") else model.observation_space
        advice = "Only an EntityEncoder in your model can follow a change of fields."
        yield Fact("The observation space", str(get_original_space(space)), advice)
    if not own.acting:
        yield Fact("The action space", str(model.action_space), "Only an ActionHead can follow.")
        return
    yield from _of_actions(own)
    if own.is_built_in:
        for name in ("lstm_use_prev_action", "lstm_use_prev_reward"):
            yield from _of_previous(model, name)


def _of_encoder(network: EncoderNetwork, where: str) -> Iterator[Fact]:
    options, at_least = network.options, ("Set it as it was, or higher.", operator.le)
    yield Fact(f"The option 'history'{where}", options.history, *at_least)
    yield Fact(
        f"Whether the option 'tables'{where} is set", bool(options.tables), allows=operator.le
    )
    if network.outer_lists:
        yield Fact(f"The option 'position'{where}", options.position, allows=operator.le)
        yield Fact(f"The option 'attention_layers'{where}", options.attention_layers, *at_least)
    if network.attention:
        yield Fact(f"The option 'attention_heads'{where}", options.attention_heads)
        attending = {own.axis[0].name for own in network.attention.lists}
        others = {own.axis[0].name for own in network.outer_lists} - attending
        yield Fact(
            f"What takes part in attention{where}",
            attending,
            "In the option forms, name the old lists as 'attending', and no others.",
            lambda old, new: not (old & others or (old & new and new - old)),
        )


def _of_previous(model: Any, name: str) -> Iterator[Fact]:
    is_modelv2 = hasattr(model, "backbone")
    is_set = bool(
        model.model_config.get(name) and (not is_modelv2 or model.model_config.get("use_lstm"))
    )
    yield Fact(f"The setting {name!r}", is_set, allows=operator.le)
    if is_set:
        yield Fact(
            f"What reads the input of {name!r}",
            "the LSTM" if is_modelv2 else "the first layer",
            "The API stacks differ in that, so set 'enable_rl_module_and_learner' as it was.",
        )


def _of_actions(own: Contents) -> Iterator[Fact]:
    assert own.acting
    choices, config = own.acting.choices, getattr(own.model, "model_config", None)
    yield Fact(
        f"Whether the action has {STRUCTURED}",
        choices.actions.is_structured,
        "Other layers choose such actions. Keep to the old kind, and see the options 'for_each', "
        "'chain' and 'select'.",
        operator.le if own.backbone else operator.eq,
    )
    has_own = isinstance(config, dict) and bool(config.get("custom_action_dist"))
    yield Fact("Whether 'custom_action_dist' is set", has_own)
    is_squashed = isinstance(own.model, EntitySACModule) and not choices.actions.has_choices
    ends_bent = own.backbone and all(stage.form != OUTPUTS for stage in own.backbone.policy)
    if has_own or is_squashed or ends_bent:
        parts = [(part.name, str(part.leaf)) for part in choices.actions.parts]
        advice = "It cannot change under SAC, 'custom_action_dist' or 'no_final_linear'."
        yield Fact("The action", parts, advice)
    if isinstance(choices, StructuredChoices):
        yield from _of_tree(choices)
    else:
        yield from (Fact(_SEEN_EACH.format(part.name), set()) for part in choices.actions.parts)


def _of_tree(choices: StructuredChoices) -> Iterator[Fact]:
    singles = choices.tree.singles
    for single, earlier in _seen_by(choices.tree.root, []):
        name = single.part.name
        yield Fact(
            f"The list for whose rows {name} is chosen",
            single.within and column_name(single.within),
        )
        if isinstance(single, Point):
            lists = {column_name(own.path) for own in single.targets}
            advice = "Give the new list a Select of its own."
            yield Fact(f"What {name} selects from", lists, advice, operator.ge)
        advice = "Keep the order of the Chain, or of the option 'chain', and add to its end."
        eaches = {own.actions.name for own in earlier if isinstance(own, Each)}
        yield Fact(_SEEN_EACH.format(name), eaches, advice, operator.ge)
        for other in singles:
            # A part that nothing saw has no weights for that, and so starts out ignored.
            sees = other in earlier if other.is_seen else None
            yield Fact(f"Whether {name} sees {other.part.name}", sees, advice, _sees_the_same)


def _sees_the_same(old: bool | None, new: bool | None) -> bool:
    return old is None or old == bool(new)


def _seen_by(chooser: Chooser, earlier: list[Chooser]) -> Iterator[tuple[Single, list[Chooser]]]:
    if isinstance(chooser, Single):
        yield chooser, earlier
    for child in chooser.children:
        yield from _seen_by(child, earlier)
        if isinstance(chooser, Group) and chooser.in_turn:
            earlier = [*earlier, *child.walk()]
