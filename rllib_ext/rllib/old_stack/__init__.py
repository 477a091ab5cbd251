"""The collector on RLlib's ModelV2 stack."""
