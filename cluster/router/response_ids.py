"""Ids of stored responses. Each names its pod and is signed for its tenant, so every router can follow it."""

import hmac
import re
import secrets

from cluster.router.refusal import Refusal

STORED_PATH = re.compile(r"/v1/responses/(?!input_tokens$|compact$)([\w-]+)(?:/cancel)?", re.ASCII)
_ID = re.compile(r"(resp_([\w-]+)_[0-9a-f]{16})([0-9a-f]{32})", re.ASCII)


class ResponseIds:
    def __init__(self, secret: str, enabled: bool) -> None:
        self.enabled = enabled
        self._secret = secret.encode()

    def new(self, pod: str, tenant: str | None) -> str:
        start = f"resp_{pod}_{secrets.token_hex(8)}"
        return start + self._signature(start, tenant)

    def pod_of(self, response_id: object, tenant: str | None) -> str:
        """Another tenant's id is refused like one that never was."""
        if not self.enabled:
            raise Refusal(400, "This cluster stores no responses. Send the conversation's history in `input` instead.")
        parts = _ID.fullmatch(str(response_id))
        if not (parts and hmac.compare_digest(parts[3], self._signature(parts[1], tenant))):
            raise not_stored()
        return parts[2]

    def _signature(self, start: str, tenant: str | None) -> str:
        return hmac.digest(self._secret, f"{start} {tenant or ''}".encode(), "sha256")[:16].hex()


def not_stored() -> Refusal:
    return Refusal(404, "No such response is stored any longer. Send the conversation's history in `input` instead.")
