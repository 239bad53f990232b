"""What the cluster tells the servers of an external group, and which commands they cannot take."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from starlette.requests import Request

from cluster.config import credentials
from cluster.config.settings import Config, Group, is_loopback
from cluster.pod.spec import JOIN_VARIABLE, PodSpec, as_variable, pool_settings
from cluster.protocol.pod_info import PodInfo, RenderSettings
from cluster.router.checks.access import Access
from cluster.router.refusal import Refusal

POD_ID = re.compile(r"(.*)-[0-9a-f]{6}(?:-r\d+)?")  # its group, and its rank if it has several
ANY_HOST = "0.0.0.0"  # each server puts its own address there


@dataclass
class Joining:
    config: Config
    access: Access
    secret: str

    async def join(self, client: Request) -> dict[str, Any]:
        config = self.config
        group = self._group_named(client.query_params.get("group"))
        if not (self.access.keyring.grants or is_loopback(config.host)):
            raise Refusal(403, "The variables hold the cluster's secret, so they need a cluster with an admin key.")
        assert config.redis
        info = PodInfo(id="", model=group.model, group=group.name, role=group.role, device="", node="", url="")
        info.external = True
        info.render_settings = RenderSettings(model=group.model)
        spec = PodSpec(
            info=info,
            cluster=config.name,
            flags=[],
            redis_url="",
            secret=self.secret,
            pool=pool_settings(config, group, int(group.host_memory or 0), ANY_HOST, self.secret),
            stored_responses=config.stored_responses,
            allow_untested_vllm=config.allow_untested_vllm,
        )
        notes = []
        if is_loopback(urlsplit(config.redis).hostname or "localhost"):
            notes.append(
                "Only servers on the cluster's machine can reach its Redis. For others, start it with --redis."
            )
        variables = {JOIN_VARIABLE: as_variable(spec), credentials.REDIS_URL: config.redis}
        return {"group": group.name, "variables": variables, "notes": notes}

    def require_supervisor(self, pod_id: str, instead: str) -> None:
        """It also knows a pod that is gone."""
        found = POD_ID.fullmatch(pod_id)
        if found and any(group.name == found[1] for group in self.config.external_groups):
            raise Refusal(409, f"Pod {pod_id} is external, so warmpod does not supervise it. {instead}")

    def _group_named(self, name: str | None) -> Group:
        groups = {group.name: group for group in self.config.external_groups}
        if not groups:
            raise Refusal(409, "The cluster has no external group. Give one `external: true`, and launch again.")
        if name is None and len(groups) > 1:
            raise Refusal(400, f"Name one of the external groups: {', '.join(groups)}.")
        if name is not None and name not in groups:
            raise Refusal(404, f"No external group is named {name}. The external groups are {', '.join(groups)}.")
        return groups[name or next(iter(groups))]
