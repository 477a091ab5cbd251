"""The `rllib-ext` command."""
