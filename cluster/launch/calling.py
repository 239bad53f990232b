"""Calls a cluster's endpoint. It imports only the standard library, since every command loads it."""

import json
import urllib.request
from typing import Any


def open_url(url: str, key: str | None, body: object = None, timeout_s: float = 10, pod: str | None = None) -> Any:
    headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
    headers |= {"x-warmpod-pod": pod} if pod else {}
    request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=timeout_s)
