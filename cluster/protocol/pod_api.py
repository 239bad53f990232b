"""The headers and routes of a pod's own port, and how the two sides of a call know each other.

The cluster's secret never travels. Whoever takes over a dead pod's address is shown only that address's token.
"""

import hmac
from urllib.parse import urlsplit

TOKEN_HEADER = "x-warmpod-token"
SIGNATURE_HEADER = "x-warmpod-signature"  # on a pod's info
HINTS_HEADER = "x-warmpod-hints"
FAILED_HEADER = "x-warmpod-failed"  # on an answer that says only that the engine is dead
PREFILLED_HEADER = "x-warmpod-prefilled"  # from a prefill pod that has saved the prompt: its summary
SUSPECT = "suspect"  # the value of `FAILED_HEADER` for a request that the engine was starting when it raised
CONTROL_PREFIX = "/warmpod/"
ALIVE_PATH = "/warmpod/alive"
INFO_PATH = "/warmpod/info"
RESET_PATH = "/warmpod/reset"
DRAIN_PATH = "/warmpod/drain"
GAUGES_PATH = "/warmpod/gauges"
TAKE_OVER_PATH = "/warmpod/take-over"
SUMMARY_PATH = "/warmpod/summary"
UNCLAIMED_PATH = "/warmpod/unclaimed"
REQUEST_ID_HEADER = "x-request-id"
# These steer an engine's cache and transfers. A client's own are dropped, at the top of a body and in `vllm_xargs`.
INTERNAL_FIELDS = ("kv_transfer_params", "ec_transfer_params", "kv_cache_report_mode")


def token_for(secret: str, url: str) -> str:
    """It opens the port that the URL names, and no other."""
    return _sign(secret, b"port " + urlsplit(url).netloc.encode())


def info_signature(secret: str, record: bytes) -> str:
    return _sign(secret, b"info " + record)


def is_same_proof(offered: str, wanted: str) -> bool:
    return hmac.compare_digest(offered.encode(errors="replace"), wanted.encode())


def _sign(secret: str, message: bytes) -> str:
    return hmac.digest(secret.encode(), message, "sha256").hex()
