"""Says which weights a pod has loaded: to routers in its lease, and to clients in `system_fingerprint`."""

import hashlib
import logging
from argparse import Namespace
from typing import Any

from vllm.entrypoints.serve.utils.fingerprint import build_system_fingerprint

from cluster.engine.connector.weights import USUAL_FORMATS, UnknownWeights, model_files
from cluster.protocol.pod_info import Weights

DIGEST_CHARS = 12

log = logging.getLogger(__name__)


def identify_weights(args: Namespace, vllm_config: Any) -> Weights | None:
    """Call it once the engine has loaded them, and before the API app is built, which takes the fingerprint."""
    load_format = vllm_config.load_config.load_format
    try:
        files = model_files(vllm_config.model_config, vllm_config.load_config)
    except (UnknownWeights, OSError) as error:
        log.warning("This pod's weights cannot be compared with other pods': %s", error)
        return None
    digest = hashlib.sha256(repr(files["weights"]).encode()).hexdigest()[:DIGEST_CHARS]
    if args.fingerprint_mode not in ("custom", "none"):
        args.fingerprint_value = f"{build_system_fingerprint(vllm_config, args.fingerprint_mode)}-{digest}"
        args.fingerprint_mode = "custom"
    chooses_files = "format" in files or load_format not in USUAL_FORMATS
    return Weights(digest, load_format if chooses_files else "")
