"""Checked observations for a ModelV2 that runs without `configure`."""

from typing import Any


class CheckedObservations:
    """On RLlib's own sampler, such a model gets checked steps, with every field in its place."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Without `configure`, making the model is all that happens on a worker of ours.
        from rllib_ext.rllib.old_stack.stock_sampler import install

        install()
        return super().__new__(cls)
