"""Python imports this file as it starts, in each process of the check."""

import os

import scripts.gpu_check.stand_ins

if os.environ.get("TRITON_INTERPRET"):
    import scripts.gpu_check.pretend_gpu  # noqa: F401
