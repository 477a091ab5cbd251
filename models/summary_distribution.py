"""The action distribution of a structured action, for the losses of both API stacks."""

from typing import Any, NoReturn

from rllib_ext.actions.layout import STRUCTURED
from rllib_ext.errors import SettingError


def refuse_sampling(*_: Any) -> NoReturn:
    raise SettingError(
        f"RLlib cannot draw {STRUCTURED}. Call rllib_ext.compute_actions, or export the policy."
    )


class SummaryDistribution:
    """The head has scored the action that came with each observation. This reads the result."""

    def __init__(self, inputs: Any, model: Any = None) -> None:
        if isinstance(inputs, tuple):
            refuse_sampling()
        self.inputs = inputs

    @classmethod
    def from_logits(cls, logits: Any, **kwargs: Any) -> "SummaryDistribution":
        return cls(logits)

    def logp(self, actions: Any) -> Any:
        return self.inputs[..., 0]

    def entropy(self) -> Any:
        return self.inputs[..., 1]

    def kl(self, other: "SummaryDistribution") -> Any:
        """Always from the policy that sampled."""
        return other.inputs[..., 2]

    multi_entropy, multi_kl = entropy, kl
    sample = deterministic_sample = to_deterministic = refuse_sampling
