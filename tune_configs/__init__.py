"""Bundled experiments, for `rllib-ext train NAME`."""
