"""A running cluster, as the commands see it."""

import json
import urllib.error
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Annotated, Any
from urllib.parse import urlencode

from typer import Option

from cluster.errors import WarmpodError, said_if_slow
from cluster.launch.calling import open_url

LOCAL_URL = "http://127.0.0.1:8000"
COMMAND_S = 900  # it may compute a long prompt on many pods
Url = Annotated[str, Option(help="The cluster's address.")]
AdminKey = Annotated[str | None, Option(envvar="WARMPOD_ADMIN_KEY", help="The admin key.")]
ViewKey = Annotated[
    str | None, Option(envvar=["WARMPOD_ADMIN_KEY", "WARMPOD_VIEW_KEY"], help="The admin key or the view key.")
]
AnyKey = Annotated[
    str | None,
    Option(
        envvar=["WARMPOD_ADMIN_KEY", "WARMPOD_VIEW_KEY", "WARMPOD_API_KEY"],
        help="The admin key or the view key. A tenant's key gets that tenant's rows.",
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


class NoCluster(WarmpodError):
    pass


class Remote:
    def __init__(self, url: str, key: str | None, activity: str = "Waiting for the cluster's answer") -> None:
        """It says `activity` if its first call is slow. A command with more calls shows its own progress."""
        self._url = url
        self._key = key
        self._first_call: AbstractContextManager[None] = said_if_slow(activity)
        self._base = base_url(url)

    @contextmanager
    def open(self, path: str, body: object = None, pod: str | None = None, timeout_s: float = 40) -> Iterator[Any]:
        notice = self._first_call
        self._first_call = nullcontext()
        try:
            with notice, open_url(self._base + path, self._key, body, timeout_s, pod) as reply:
                yield reply
        except urllib.error.HTTPError as error:
            raise WarmpodError(f"{self._url} answered {error.code} {error.reason}: {_cause(error)}") from error
        except (OSError, ValueError) as error:
            raise NoCluster(f"No warmpod cluster answers at {self._url}: {getattr(error, 'reason', error)}") from error

    def json(self, path: str, body: object = None, **query: object) -> Any:
        with self.open(_with_query(path, query), body) as reply:
            return json.load(reply)

    def command(self, path: str, body: object = None, **query: object) -> Any:
        with self.open(_with_query(path, query), body or {}, timeout_s=COMMAND_S) as reply:
            return json.load(reply)

    def status(self) -> dict[str, Any]:
        return dict(self.json("/warmpod/status"))


def base_url(url: str) -> str:
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


def _with_query(path: str, query: dict[str, object]) -> str:
    given = urlencode({name: value for name, value in query.items() if value is not None}, doseq=True)
    return f"{path}?{given}" if given else path


def _cause(error: urllib.error.HTTPError) -> str:
    if error.code in (401, 403):
        return "give the admin key with --key"
    try:
        return str(json.load(error)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return "is it a warmpod cluster?"
