"""Who may call what. With no key set, anyone may call anything."""

import hmac
import time

from msgspec.structs import replace
from starlette.datastructures import Headers

from cluster.config.settings import Config
from cluster.index.control_state import ControlCopy, Grant, Keyring, TenantPolicy
from cluster.protocol.tenancy import tenant_name
from cluster.router.refusal import Refusal


class Access:
    """Keys are looked up by their digests, so the time taken tells nothing of a key."""

    def __init__(self, config: Config, secret: str, launched_at: float, control: ControlCopy) -> None:
        self._secret = secret.encode()
        self._control = control
        self.launched = self.keyring_of(config, launched_at)

    @property
    def keyring(self) -> Keyring:
        shared = self._control.current.keyring
        return shared if shared and shared.read_at >= self.launched.read_at else self.launched

    @property
    def usual_tenant(self) -> str | None:
        """The tenant of the API key and the admin key. It is None in a cluster with no tenants."""
        return "" if self.keyring.tenants else None

    def purged_at_ms(self, tenant: str | None) -> int:
        return self._control.current.purges.get(tenant_name(tenant), 0)

    def keyring_of(self, config: Config, read_at: float) -> Keyring:
        usual_tenant = "" if config.tenants else None
        grants = {
            config.view_key: Grant("view", None),
            config.api_key: Grant("client", usual_tenant),
            config.admin_key: Grant("admin", usual_tenant),
        }
        grants |= {key: Grant("client", name) for name, tenant in config.tenants.items() for key in tenant.keys}
        by_digest = {self._digest(key.encode()): grant for key, grant in grants.items() if key}
        policies = {
            name: TenantPolicy(tenant.request_class, tenant.max_requests, tenant.tokens_per_minute)
            for name, tenant in config.tenants.items()
        }
        return Keyring(read_at, by_digest, list(config.tenants), policies=policies)

    def policy_of(self, tenant: str | None) -> TenantPolicy | None:
        """The API key has none."""
        return self.keyring.policies.get(tenant, TenantPolicy()) if tenant else None

    def require_client(self, headers: Headers) -> str | None:
        """Returns the caller's tenant."""
        keyring = self.keyring
        offered = self._offered(headers)
        for grant in offered:
            if grant.role != "view":
                return grant.tenant
        if offered:
            raise Refusal(403, "The view key only reads figures. An API key is needed.")
        if keyring.grants and time.time() >= keyring.keyless_until:
            raise Refusal(401, "A valid API key is needed, as a bearer token or in x-api-key.")
        return None

    def require_admin(self, headers: Headers) -> str | None:
        self._require(headers, {"admin"}, "The admin key is needed, as a bearer token.")
        return self.usual_tenant

    def require_viewer(self, headers: Headers) -> None:
        self._require(headers, {"admin", "view"}, "The admin key is needed, or the view key, as a bearer token.")

    def tenant_named(self, name: str | None) -> str | None:
        """For an admin's request on behalf of a tenant."""
        if not name or name == tenant_name(None):
            return self.usual_tenant
        if name not in self.keyring.tenants:
            raise Refusal(404, f"No tenant is named {name}.")
        return name

    def _require(self, headers: Headers, roles: set[str], message: str) -> None:
        offered = self._offered(headers)
        if self.keyring.grants and not any(grant.role in roles for grant in offered):
            raise Refusal(403 if offered else 401, message)

    def _offered(self, headers: Headers) -> list[Grant]:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        grants = (self.keyring.grants.get(self._digest(key.encode("latin-1"))) for key in keys if key)
        return [grant for grant in grants if grant and (grant.until is None or time.time() < grant.until)]

    def _digest(self, key: bytes) -> bytes:
        return hmac.digest(self._secret, b"key " + key, "sha256")


def succeed(old: Keyring, new: Keyring, grace_s: float) -> Keyring:
    """The new keyring, in which the keys that it lacks still work for `grace_s` at most."""
    now = time.time()
    if not new.grants:
        return replace(new)
    retired = {}
    for digest, grant in old.grants.items():
        until = min(now + grace_s, grant.until or now + grace_s)
        if until > now:
            retired[digest] = replace(grant, until=until)
    keyless_until = min(old.keyless_until, now + grace_s) if old.grants else now + grace_s
    retired_tenants = {grant.tenant for grant in retired.values()}
    policies = {name: policy for name, policy in old.policies.items() if name in retired_tenants} | new.policies
    return replace(new, grants=retired | new.grants, keyless_until=keyless_until, policies=policies)
