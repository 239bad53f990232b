"""What the head of a fleet on AWS does at each `ray up`, which Ray's provider leaves undone.

It calls only EC2. The role that Ray gives a head (autoscaler/_private/aws/config.py) has no right to Systems Manager,
so the head could not start a worker from the `resolve:ssm:` reference that it was itself started from.
"""

import ipaddress
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cluster.config.devices import devices_per_node
from cluster.config.settings import Config
from cluster.errors import WarmpodError
from cluster.launch.aws.instances import IMAGES, MachineImage

RULE_DESCRIPTION = "warmpod allow_cidr"


def endpoint_rules(allow_cidr: str | None, port: int) -> list[dict[str, Any]]:
    """As EC2's `IpPermissions`."""
    if not allow_cidr:
        return []
    try:
        network = ipaddress.IPv4Network(allow_cidr)
    except ValueError as error:
        raise WarmpodError(f"fleet.aws.allow_cidr: give one IPv4 range, such as 192.0.2.0/24 ({error})") from error
    ranges = [{"CidrIp": str(network), "Description": RULE_DESCRIPTION}]
    return [{"FromPort": port, "ToPort": port, "IpProtocol": "tcp", "IpRanges": ranges}]


def prepare_head(config: Config, bootstrap_file: Path, folder: Path, say: Callable[[str], None]) -> Path:
    """Returns the file for Ray's autoscaler to follow: the one that `ray up` sent, with ids for the workers' images."""
    aws = config.fleet.aws
    assert aws
    launch = json.loads(bootstrap_file.read_text())
    node_types = launch["available_node_types"]
    [security_group] = node_types[launch["head_node_type"]]["node_config"]["SecurityGroupIds"]
    with _ec2(aws.region) as ec2:
        _apply_rules(ec2, security_group, aws.allow_cidr, config.port, say)
        _check_resources(config, node_types)
        workers = [node_types[group.name]["node_config"] for group in config.groups]
        _choose_images(ec2, workers, folder / "images.json", say)
    partial = folder / "autoscaler.partial"  # the autoscaler reads its file every few seconds
    partial.write_text(json.dumps(launch))
    return partial.replace(folder / "autoscaler.json")


def public_address(region: str, private_address: str) -> str:
    """The private one, if the head has no other."""
    filters = [
        {"Name": "private-ip-address", "Values": [private_address]},
        {"Name": "tag:ray-node-type", "Values": ["head"]},
        {"Name": "instance-state-name", "Values": ["running"]},
    ]
    with _ec2(region) as ec2:
        for reservation in ec2.describe_instances(Filters=filters)["Reservations"]:
            return str(reservation["Instances"][0].get("PublicIpAddress", private_address))
    return private_address


@contextmanager
def _ec2(region: str) -> Iterator[Any]:
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield boto3.client("ec2", region)
    except (BotoCoreError, ClientError) as error:
        raise WarmpodError(f"The head's call to EC2 failed: {error}") from error


def _apply_rules(ec2: Any, group_id: str, allow_cidr: str | None, port: int, say: Callable[[str], None]) -> None:
    """Ray writes rules only into a group that has none. A new group would make it replace every node."""
    pages = ec2.get_paginator("describe_security_group_rules").paginate(
        Filters=[{"Name": "group-id", "Values": [group_id]}]
    )
    rules = [rule for rule in pages.search("SecurityGroupRules[]") if not rule["IsEgress"] and "CidrIpv4" in rule]
    present = {(rule["IpProtocol"], rule["FromPort"], rule["ToPort"], rule["CidrIpv4"]): rule for rule in rules}
    for permission in endpoint_rules(allow_cidr, port):
        cidr = permission["IpRanges"][0]["CidrIp"]
        kept_rule = present.pop(("tcp", port, port, cidr), None)
        if not kept_rule:
            ec2.authorize_security_group_ingress(GroupId=group_id, IpPermissions=[permission])
            say(f"Opened port {port} to {cidr}")
    for (_, first_port, _, cidr), rule in present.items():
        if rule.get("Description") == RULE_DESCRIPTION:  # any other is the operator's
            ec2.revoke_security_group_ingress(GroupId=group_id, SecurityGroupRuleIds=[rule["SecurityGroupRuleId"]])
            say(f"Closed port {first_port} to {cidr}")


def _check_resources(config: Config, node_types: dict[str, Any]) -> None:
    """Ray only warns when it cannot look an instance type up, and pods that fit on no type would wait for ever."""
    for group in config.groups:
        resources = node_types[group.name]["resources"]
        if "CPU" not in resources:
            names = sorted({each["node_config"]["InstanceType"] for each in node_types.values()})
            raise WarmpodError(
                f"`ray up` could not look up {', '.join(names)}. Check that the region has each, and that you may "
                "call ec2:DescribeInstanceTypes. Then run it again with --no-config-cache."
            )
        needed = devices_per_node(group.flags)
        found = resources.get("GPU", 0)
        if group.device == "cuda" and found < needed:
            raise WarmpodError(
                f"The pods `{group.name}` need {needed} GPU(s) each, and {group.instance_type} has {found}"
            )


def _choose_images(ec2: Any, node_configs: list[dict[str, Any]], file: Path, say: Callable[[str], None]) -> None:
    """The head keeps its first choice, since Ray ends every worker whose image is no longer the one in its file."""
    chosen: dict[str, str] = json.loads(file.read_text()) if file.exists() else {}
    images = {image.reference: image for image in IMAGES.values()}
    for node_config in node_configs:
        image = images.get(node_config["ImageId"])
        if not image:  # the operator's own
            continue
        if image.parameter not in chosen:
            newest = _newest(ec2, image)
            chosen[image.parameter] = newest["ImageId"]
            say(f"Workers will start from {newest['ImageId']}: {newest['Name']}")
        node_config["ImageId"] = chosen[image.parameter]
    file.write_text(json.dumps(chosen))


def _newest(ec2: Any, image: MachineImage) -> Any:
    filters = [{"Name": "name", "Values": [image.name_pattern]}, {"Name": "state", "Values": ["available"]}]
    found = ec2.describe_images(Owners=[image.owner], Filters=filters)["Images"]
    if not found:
        raise WarmpodError(f"{ec2.meta.region_name} has no image named `{image.name_pattern}`: set fleet.aws.ami")
    return max(found, key=lambda each: each["CreationDate"])
