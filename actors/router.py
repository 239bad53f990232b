"""A router: the Serve ingress."""

from ray import serve
from starlette.types import ASGIApp

from cluster.config import Config
from cluster.gateway.app import Gateway


@serve.ingress()
class Router:
    def __init__(self, config: Config, secret: str, others: list[object]) -> None:
        """Taking the other deployments makes them part of the application. Their handles are not used."""
        self._gateway = Gateway(config, secret)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._gateway

    def check_health(self) -> None:
        self._gateway.check_health()
