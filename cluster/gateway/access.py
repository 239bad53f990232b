"""Who may call what. With no key set, anyone may call anything."""

import hmac

from starlette.datastructures import Headers

from cluster.config import Config
from cluster.gateway.errors import Refusal


def require_client(config: Config, headers: Headers) -> None:
    if not (is_admin(config, headers) or _carries(headers, config.api_key)):
        raise Refusal(401, "A valid API key is needed, as a bearer token or in x-api-key.")


def require_admin(config: Config, headers: Headers) -> None:
    if not is_admin(config, headers):
        raise Refusal(403 if _carries(headers, config.api_key) else 401, "The admin key is needed, as a bearer token.")


def is_admin(config: Config, headers: Headers) -> bool:
    return not (config.api_key or config.admin_key) or _carries(headers, config.admin_key)


def _carries(headers: Headers, key: str | None) -> bool:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return bool(key) and any(hmac.compare_digest(each.encode("latin-1"), str(key).encode()) for each in offered)
