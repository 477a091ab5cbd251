"""`configure`, and the adapters to both API stacks: every use of RLlib's internals."""
