"""Says which weights a pod has loaded: to routers in its lease, and to clients in `system_fingerprint`."""

import hashlib
import logging
from typing import Any

from cluster.engine.connector.weights import USUAL_FORMATS, UnknownWeights, model_files
from cluster.protocol.pod_info import Weights

DIGEST_CHARS = 12

log = logging.getLogger(__name__)


def identify_weights(vllm_config: Any) -> Weights | None:
    """Call it once the engine has loaded them."""
    load_format = vllm_config.load_config.load_format
    try:
        files = model_files(vllm_config.model_config, vllm_config.load_config)
    except (UnknownWeights, OSError) as error:
        log.warning("This pod's weights cannot be compared with other pods': %s", error)
        return None
    digest = hashlib.sha256(repr(files["weights"]).encode()).hexdigest()[:DIGEST_CHARS]
    chooses_files = "format" in files or load_format not in USUAL_FORMATS
    return Weights(digest, load_format if chooses_files else "")


def mark_answers(api: Any, weights: Weights) -> None:
    """vLLM's own fingerprint knows the model's path, and not the files there. Each API has a copy of it."""
    if api.state.args.fingerprint_mode == "custom":
        return
    for name in api.state:
        serving = api.state[name]
        if getattr(serving, "system_fingerprint", None):
            serving.system_fingerprint += f"-{weights.digest}"
