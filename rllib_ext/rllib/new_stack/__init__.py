"""The collector on RLlib's RLModule stack."""
