"""Time every feature beside the best stock way to do the same job."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["TF_USE_LEGACY_KERAS"] = "1"  # Stock RLlib fails without it.
if hasattr(os, "sched_setaffinity"):  # TensorFlow and JAX would take every core.
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])

from . import attention, batched, inference, own_models, timing, training

# APPO and IMPALA leave threads behind, whose time would count as bookkeeping in the batched cases.
timing.run(
    batched.CASES | own_models.CASES | training.CASES | attention.CASES | inference.CASES, __doc__
)
