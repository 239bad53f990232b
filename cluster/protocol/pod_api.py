"""The headers and routes of a pod's own port."""

SECRET_HEADER = "x-warmpod-secret"
HINTS_HEADER = "x-warmpod-hints"
FAILED_HEADER = "x-warmpod-failed"  # on an answer that says only that the engine is dead
PREFILLED_HEADER = "x-warmpod-prefilled"  # from a prefill pod that has saved the prompt: how much of it was a hit
SUSPECT = "suspect"  # the value of `FAILED_HEADER` for a request that the engine was starting when it raised
ALIVE_PATH = "/warmpod/alive"
INFO_PATH = "/warmpod/card"
RESET_PATH = "/warmpod/reset"
DRAIN_PATH = "/warmpod/drain"
GAUGES_PATH = "/warmpod/gauges"
TAKE_OVER_PATH = "/warmpod/take-over"
# These steer an engine's cache and transfers. A client's own are dropped, at the top of a body and in `vllm_xargs`.
INTERNAL_FIELDS = ("kv_transfer_params", "ec_transfer_params", "kv_cache_report_mode")
