"""For `ray up`, on the operator's own hosts or on AWS. It also writes the folder that the file mounts."""

import json
import shlex
from pathlib import Path
from typing import Any

from cluster.config import credentials
from cluster.config.nodes import nodes_per_pod
from cluster.config.settings import Config, Group
from cluster.errors import WarmpodError
from cluster.launch.aws.fleet_size import min_instances
from cluster.launch.manifests import aws_machines, common, node_files
from cluster.launch.serve_file import FLEET_FOLDER

INDEX_URL = "WARMPOD_INDEX_URL"  # kept among the secrets, since it may hold a password


def render(config: Config) -> str:
    fleet = config.fleet
    home = FLEET_FOLDER.format(config.name)
    if bool(fleet.hosts) == bool(fleet.aws):
        raise WarmpodError("For ray-up, the config's `fleet` needs either `hosts` (the head first) or `aws`")
    if len(set(fleet.hosts)) < len(fleet.hosts):
        raise WarmpodError("fleet.hosts: a host is given twice")
    if len(fleet.hosts) > 1 and not fleet.ssh_key:
        raise WarmpodError("fleet.ssh_key: give the key's file, which the head needs to reach the workers")
    for group in config.groups:
        if fleet.hosts and (nodes := nodes_per_pod(group.flags)) > len(fleet.hosts):
            raise WarmpodError(
                f"fleet.hosts: each pod `{group.name}` spans {nodes} hosts, and there are {len(fleet.hosts)}"
            )
    if fleet.bundle and not Path(fleet.bundle, "wheels").expanduser().is_dir():
        raise WarmpodError(f"fleet.bundle: {fleet.bundle} has no folder `wheels`")
    config, secrets = common.for_a_fleet(config, nodes=len(fleet.hosts) or min_instances(config))
    secrets |= {INDEX_URL: fleet.index_url} if fleet.index_url else {}
    tenants = config.model_dump(mode="json", exclude_defaults=True).get("tenants", {})
    secrets[credentials.TENANTS] = common.to_yaml(["Change this on the head, and run `warmpod reload`."], tenants)
    if fleet.aws:
        config, machines = aws_machines.machines(config, fleet.aws)
    else:
        machines = _own_hosts(fleet.hosts)
    config.fleet = fleet.model_copy(update={"index_url": None, "ssh_key": None, "bundle": None})

    code = node_files.write_node_files(Path(home, "kit").expanduser())
    keys = node_files.write_secrets(Path(home, "secrets").expanduser(), config, secrets)
    head_only = f"{home}/head-only"
    for_workers = [*common.pods_secrets(config), INDEX_URL]
    node_files.write_head_only(Path(head_only).expanduser(), Path(home, "secrets").expanduser(), for_workers)
    files = node_files.Files(f"{home}/files")
    groups = [files.send(group) if fleet.send_files else group for group in config.all_groups]
    config = config.with_only(
        each.model_copy(update={"revision": node_files.digest(each.revision, code)}) for each in groups
    )
    settings = json.dumps(config.model_dump(mode="json", exclude_defaults=True) | {"log_dir": config.log_dir})
    # A worker is brought up to date only when its own commands change, so they carry a digest of what it must have.
    release = node_files.digest(code, keys, [group.revision for group in config.groups])
    node = f"{home}/bin/python -m cluster.launch.node"
    bundle = {f"{home}/bundle": str(Path(fleet.bundle).expanduser().absolute())} if fleet.bundle else {}
    mounts = {f"{home}/secrets/{node_files.HEAD_ONLY}": head_only}  # first, so that it is there before any key
    mounts |= {f"{home}/{name}": f"{home}/{name}" for name in ("kit", "secrets")}
    launch = {
        "cluster_name": f"warmpod-{config.name}".replace("_", "-"),
        **machines,
        "auth": {"ssh_user": fleet.ssh_user} | ({"ssh_private_key": fleet.ssh_key} if fleet.ssh_key else {}),
        "file_mounts": mounts | bundle | files.mounts,
        "rsync_filter": [node_files.HEAD_ONLY],
        "initialization_commands": aws_machines.first_commands(config) if fleet.aws and not fleet.aws.ami else [],
        "setup_commands": [f"bash {home}/kit/setup.sh {_pins_for(config.groups)} {shlex.quote(fleet.python or '')}"],
        # The pins have boto3, but an environment of the operator's own may not.
        "head_setup_commands": [f"{home}/bin/install boto3"] if fleet.aws else [],
        "worker_setup_commands": [],
        "head_start_ray_commands": [f"{node} head {release} {node_files.digest(code, keys)} {shlex.quote(settings)}"],
        "worker_start_ray_commands": [f"{node} worker {release} $RAY_HEAD_IP"],
    }
    comment = ["Launch it with: ray up FILE. After any change, render it again and run that again."]
    if not config.allow_no_key:
        names = f"{credentials.API_KEY}, {credentials.ADMIN_KEY} and {credentials.VIEW_KEY}"
        comment.append(f"The keys are in {home}/secrets: {names}")
    return common.to_yaml(comment, launch)


def _pins_for(groups: list[Group]) -> str:
    """When every pod runs in an image or is external, the nodes' own vLLM serves only the routers."""
    if not all(group.image for group in groups):
        return "auto"
    if groups and all(group.device in ("910b", "310p") for group in groups):
        return "cpu-vllm-0.30"  # the release in our Ascend images
    return "cpu"


def _own_hosts(hosts: list[str]) -> dict[str, Any]:
    head, *workers = hosts
    return {"provider": {"type": "local", "head_ip": head, "worker_ips": workers}}
