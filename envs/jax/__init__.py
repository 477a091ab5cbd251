"""JAX environments as Gymnasium vector environments. Needs the `jax` extra."""

import os
from importlib.util import find_spec

if not (find_spec("jax") and find_spec("array_api_compat")):
    raise ModuleNotFoundError(
        "JAX environments need the `jax` extra of rllib-ext: pip install jax array-api-compat",
        name="jax",
    )

# By default JAX takes three quarters of a GPU's memory at once, which the learner needs.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
