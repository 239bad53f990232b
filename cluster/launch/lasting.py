"""What `warmpod serve` keeps from one start to the next, so that external pods find it again with no restart."""

import hmac
import secrets
from pathlib import Path

from cluster.config import credentials
from cluster.config.settings import Config
from cluster.errors import WarmpodError

REDIS_PORTS = range(20_000, 30_000)  # below those that Linux gives to connections


def lasting_secret(config: Config) -> str:
    if secret := credentials.find(credentials.CLUSTER_SECRET):
        return secret
    path = Path(config.state_dir, f"{config.name}.secret").expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
        if not path.read_text():
            path.write_text(secrets.token_hex(24))
        return path.read_text().strip()
    except OSError as error:
        raise WarmpodError(f"Cannot keep the secret for external pods in {path}: {error.strerror}") from error


def lasting_redis_url(config: Config) -> str:
    digest = hmac.digest(lasting_secret(config).encode(), f"redis {config.name}".encode(), "sha256")
    port = REDIS_PORTS[int.from_bytes(digest[16:]) % len(REDIS_PORTS)]
    return f"redis://:{digest[:16].hex()}@127.0.0.1:{port}"
