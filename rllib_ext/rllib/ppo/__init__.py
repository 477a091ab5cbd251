"""PPO's epochs over one train batch, for torch on both API stacks.

They give the results of RLlib's own loops, which remain for recurrent models, several learners,
and any loss, optimizer or callback of the user's own.
"""
