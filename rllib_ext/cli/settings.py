"""Where the pickles of format 1 look for the class of a `policy_mapping_fn` from a file."""

from rllib_ext.experiments.settings import PatternMapping

__all__ = ["PatternMapping"]
