"""`ray up` with Ray's own AWS provider, against moto in this process. The nodes' shells are the only other stand-in."""

import json
import shlex
import shutil
import socket
import subprocess
import tempfile
from base64 import b64decode
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from cluster.config.config_file import load_config
from cluster.config.devices import actor_options
from cluster.errors import WarmpodError
from cluster.launch.aws import head_node
from cluster.launch.aws.fleet_size import min_instances
from cluster.launch.aws.instances import InstanceType
from cluster.launch.manifests import ray_up
from tests.support.real import ROOT

REGION, CANONICAL, AMAZON = "us-west-2", "099720109477", "898082745236"
UBUNTU = "resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/{}/hvm/ebs-gp3/ami-id"
WITH_DRIVER = "resolve:ssm:/aws/service/deeplearning/ami/{}/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
GPU_IMAGE = "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu {}) {}"
CPU_IMAGE = "ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-{}-server-{}"
PUBLISHED = [
    ("ami-gpuold", AMAZON, GPU_IMAGE.format("24.04", 20260901)),
    ("ami-gpu", AMAZON, GPU_IMAGE.format("24.04", 20261006)),
    ("ami-gpuolder", AMAZON, GPU_IMAGE.format("24.04", 20260801)),
    ("ami-jammy", AMAZON, GPU_IMAGE.format("22.04", 20261007)),
    ("ami-strangers", "111122223333", GPU_IMAGE.format("24.04", 20261008)),
    ("ami-gpuarm", AMAZON, "Deep Learning ARM64 Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) 20261009"),
    ("ami-arm", CANONICAL, CPU_IMAGE.format("arm64", 20261001)),
    ("ami-x86", CANONICAL, CPU_IMAGE.format("amd64", 20261002)),
]
SSH = (22, "0.0.0.0/0")


@pytest.fixture
def render(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def render(aws=None, fleet=None, **settings):
        fleet = {"aws": {"region": REGION} | (aws or {})} | (fleet or {})
        Path("c.yaml").write_text(
            yaml.safe_dump({"model": "m", "instance_type": "g6e.2xlarge", "fleet": fleet} | settings)
        )
        return ray_up.render(load_config(Path("c.yaml"), {}))

    return render


class HeadShell:
    """In place of ssh. Of the head's start command, it runs the part that calls AWS."""

    def __init__(self, folder):
        self.folder, self.said, self.error = folder, [], None

    def run(self, command, **_):
        if "cluster.launch.node head" in command:
            self.config = load_config(None, json.loads(shlex.split(command)[-1]))
            try:
                file = head_node.prepare_head(self.config, self.folder / "sent.json", self.folder, self.said.append)
                self.scaling = yaml.safe_load(file.read_text())
            except WarmpodError as error:
                self.error = str(error)

    def run_rsync_up(self, source, target, **_):
        if target == "~/ray_bootstrap_config.yaml":
            shutil.copy(source, self.folder / "sent.json")

    def run_init(self, **_):
        return False

    def remote_shell_command_str(self):
        return "ssh"


class Account:
    def __init__(self, folder):
        import boto3

        self.ec2, self.iam = boto3.resource("ec2", REGION), boto3.resource("iam", REGION)
        self.shell = HeadShell(folder)

    def publish(self, image_id, owner, name):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.ec2.models import ec2_backends
        from moto.ec2.models.amis import Ami

        backend, date = ec2_backends[DEFAULT_ACCOUNT_ID][REGION], datetime.strptime(name[-8:], "%Y%m%d")
        alias = "amazon" if owner == AMAZON else None
        backend.amis[image_id] = Ami(
            backend, image_id, name=name, owner_id=owner, owner_alias=alias, creation_date=date
        )

    def ray_up(self, text):
        from ray.autoscaler._private.commands import create_or_update_cluster

        Path("fleet.yaml").write_text(text)
        create_or_update_cluster("fleet.yaml", None, None, no_restart=False, restart_only=False, yes=True)

    def start_workers(self):
        """Those that Ray's scheduler wants for the pods, from the file that the head's autoscaler follows."""
        from ray.autoscaler._private.node_provider_availability_tracker import NodeAvailabilitySummary
        from ray.autoscaler._private.providers import _get_node_provider
        from ray.autoscaler._private.resource_demand_scheduler import ResourceDemandScheduler

        config, scaling, demands = self.shell.config, self.shell.scaling, []
        for group in config.groups:
            options = actor_options(config, group)
            gpus = {"GPU": options["num_gpus"]} if "num_gpus" in options else {}
            demands += [options["resources"] | gpus] * group.min_pods
        provider, types = (
            _get_node_provider(scaling["provider"], scaling["cluster_name"]),
            scaling["available_node_types"],
        )
        limits = scaling["max_workers"], scaling["head_node_type"], scaling["upscaling_speed"]
        wanted, unmet = ResourceDemandScheduler(provider, types, *limits).get_nodes_to_launch(
            provider.non_terminated_nodes({}), {}, demands, {}, [], {}, [], NodeAvailabilitySummary({})
        )
        assert not unmet
        for name, count in wanted.items():
            tags = {"ray-node-type": "worker", "ray-user-node-type": name}
            for _ in range(count):  # moto starts the least number that is asked for, and EC2 the most
                provider.create_node(types[name]["node_config"], tags, 1)

    def instances(self):
        return list(self.ec2.instances.filter(Filters=[{"Name": "instance-state-name", "Values": ["running"]}]))

    def types_and_images(self):
        return sorted((instance.instance_type, instance.image_id) for instance in self.instances())

    def security_group(self):
        [group_id] = {group["GroupId"] for instance in self.instances() for group in instance.security_groups}
        return self.ec2.SecurityGroup(group_id)

    def open_ports(self):
        rules = self.security_group().ip_permissions
        return {(rule["FromPort"], each["CidrIp"]) for rule in rules for each in rule["IpRanges"]}


@pytest.fixture
def account(render, tmp_path, monkeypatch):
    def connect(*_):
        raise AssertionError("nothing may leave this process")

    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # Ray's cache of configs
    for name in ("AWS_PROFILE", "AWS_ENDPOINT_URL", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN"):
        monkeypatch.setenv(name, "testing")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
    from moto import mock_aws
    from ray.autoscaler._private import providers
    from ray.autoscaler._private.aws import config, node_provider

    monkeypatch.setattr(config, "time", SimpleNamespace(sleep=lambda _: None))  # 30 s for IAM to spread
    monkeypatch.setattr(node_provider, "TAG_BATCH_DELAY", 0)
    monkeypatch.setattr(providers, "_provider_instances", {})
    with mock_aws(config={"iam": {"load_aws_managed_policies": True}}):
        account = Account(tmp_path)
        monkeypatch.setattr(node_provider.AWSNodeProvider, "get_command_runner", lambda *_, **__: account.shell)
        for image in PUBLISHED:
            account.publish(*image)
        yield account


@pytest.mark.long
def test_ray_starts_the_examples_instances_with_their_images_and_security_group(account):
    account.ray_up(ray_up.render(load_config(ROOT / "deploy/examples/aws.yaml", {})))
    [head] = account.instances()
    account.start_workers()
    # EC2 resolves the head's reference, and moto keeps it as it is.
    assert account.types_and_images() == [*[("g6e.2xlarge", "ami-gpu")] * 2, ("m6i.2xlarge", UBUNTU.format("amd64"))]
    assert account.security_group().group_name == "warmpod-default"
    assert account.open_ports() == {SSH, (8000, "192.0.2.0/24")}
    assert {volume.size for instance in account.instances() for volume in instance.volumes.all()} == {300}
    assert [instance.id for instance in account.instances() if instance.iam_instance_profile] == [head.id]
    [role] = account.iam.InstanceProfile(head.iam_instance_profile["Arn"].rpartition("/")[2]).roles
    assert "AmazonEC2FullAccess" in {policy.arn.rpartition("/")[2] for policy in role.attached_policies.all()}
    assert head_node.public_address(REGION, head.private_ip_address) == head.public_ip_address


@pytest.mark.long
def test_each_group_gets_the_image_and_the_number_of_instances_that_it_needs(account, render):
    groups = [
        {"name": "large", "instance_type": "p5.48xlarge", "pods": 5, "vllm_flags": "-tp 4", "resources": {"efa": 1}},
        {"name": "many", "instance_type": "g6.xlarge", "pods": 7},
        {"name": "arm", "instance_type": "c8g.4xlarge", "device": "cpu"},
        {"name": "x86", "instance_type": "m7i.4xlarge", "device": "cpu"},
    ]
    account.ray_up(render({"head_type": "m8g.2xlarge"}, pod_groups=groups))
    account.start_workers()
    assert account.types_and_images() == [
        ("c8g.4xlarge", "ami-arm"),
        *[("g6.xlarge", "ami-gpu")] * 7,
        ("m7i.4xlarge", "ami-x86"),
        ("m8g.2xlarge", UBUNTU.format("arm64")),
        *[("p5.48xlarge", "ami-gpu")] * 3,
    ]


@pytest.mark.long
def test_a_changed_or_removed_range_is_closed_and_no_node_is_replaced(account, render):
    account.ray_up(render({"allow_cidr": "192.0.2.0/24"}))
    account.start_workers()
    instances, node_types = account.instances(), account.shell.scaling["available_node_types"]

    def add_rule(**source):
        rule = {"IpProtocol": "tcp", "FromPort": 8000, "ToPort": 8000, "IpRanges": [source]}
        account.security_group().authorize_ingress(IpPermissions=[rule])

    add_rule(CidrIp="203.0.113.0/25", Description="the office")
    add_rule(CidrIp="203.0.113.128/25")
    account.publish("ami-gpunew", AMAZON, GPU_IMAGE.format("24.04", 20261101))
    for allow_cidr, port in [("198.51.100.0/24", 8000), ("192.0.2.0/24", 8000), ("192.0.2.0/24", 9000), (None, 9000)]:
        changed_port = {"port": port} if port != 8000 else {}  # so the second comes from Ray's cache of configs
        account.ray_up(render({"allow_cidr": allow_cidr}, **changed_port))
        ours = {(port, allow_cidr)} if allow_cidr else set()
        assert account.open_ports() == {SSH, (8000, "203.0.113.0/25"), (8000, "203.0.113.128/25")} | ours
        assert account.instances() == instances
        assert account.shell.scaling["available_node_types"] == node_types  # by these, Ray tells an outdated worker
    assert account.shell.said[-1] == "Closed port 9000 to 192.0.2.0/24"


@pytest.mark.long
def test_the_operators_own_key_and_image_are_used(account, render):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "a: #b", "-f", "key"], check=True)
    account.ray_up(render({"ami": "ami-jammy"}, {"ssh_key": "~/key"}))
    account.start_workers()
    assert account.types_and_images() == [("g6e.2xlarge", "ami-jammy"), ("m6i.2xlarge", "ami-jammy")]
    for instance in account.instances():
        user_data = b64decode(instance.describe_attribute(Attribute="userData")["UserData"]["Value"])
        assert yaml.safe_load(user_data) == {"ssh_authorized_keys": [Path("key.pub").read_text().strip()]}


@pytest.mark.long
def test_an_instance_type_that_aws_lacks_is_named_by_the_head(account, render):
    account.ray_up(render(instance_type="g6e.3xlarge"))
    assert "could not look up g6e.3xlarge" in account.shell.error


@pytest.mark.long
def test_what_we_read_from_a_types_name_agrees_with_the_catalog_of_aws(account):
    catalog = account.ec2.meta.client.describe_instance_types()["InstanceTypes"]
    assert len(catalog) > 1000
    for listed in (each for each in catalog if not each["InstanceType"].startswith("mac")):
        ours, gpus = InstanceType.parse(listed["InstanceType"]), listed.get("GpuInfo", {}).get("Gpus", [{}])[0]
        assert ours.is_arm == ("arm64" in listed["ProcessorInfo"]["SupportedArchitectures"]), ours
        assert ours.has_nvidia_gpu == (gpus.get("Manufacturer") == "NVIDIA"), ours
        assert ours.gpus in (None, gpus.get("Count")), ours


def test_arm_with_gpus_gets_the_arm_image_that_has_a_driver(render):
    types = yaml.safe_load(render(instance_type="p6e-gb200.36xlarge"))["available_node_types"]
    assert types["pod"]["node_config"]["ImageId"] == WITH_DRIVER.format("arm64")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"instance_type": "p3.2xlarge"}, "CUDA 13 has dropped"),
        ({"instance_type": "p3.2xlarge", "image": "own"}, "open driver"),
        ({"instance_type": "g5g.xlarge"}, "begin at Ampere"),
        ({"instance_type": "g6f.large"}, "GRID driver"),
        ({"instance_type": "g4ad.xlarge"}, "has no NVIDIA GPU"),
        ({"instance_type": "inf2.xlarge"}, "has no NVIDIA GPU"),
        ({"instance_type": "g6e"}, "not an EC2 instance type"),
        ({"device": "cpu"}, "CPU pods keep off"),
        ({"device": "910b"}, "AWS has no instance"),
        ({"vllm_flags": "--tensor-parallel-size 2"}, "needs 2 GPUs, and it has 1"),
        ({"aws": {"head_type": "mac2.metal"}}, "runs macOS"),
        ({"aws": {"head_type": "m8g.large", "ami": "ami-own"}}, "another kind of processor"),
        ({"aws": {"allow_cidr": "192.0.2.7/24"}}, "has host bits set"),
        ({"aws": {"allow_cidr": "2001:db8::/32"}}, "one IPv4 range"),
        ({"fleet": {"ssh_key": "absent"}}, "fleet.ssh_key"),
    ],
)
def test_what_cannot_work_on_aws_is_refused_with_the_reason(render, settings, cause):
    with pytest.raises(WarmpodError, match=cause):
        render(**settings)


def test_a_pod_across_nodes_may_have_an_instance_for_each_of_them(render):
    launch = yaml.safe_load(render(instance_type="p5.48xlarge", pods=2, vllm_flags="-tp 8 -pp 2 --nnodes 2"))
    assert launch["available_node_types"]["pod"]["max_workers"] == 6  # with the spare pod's
    with pytest.raises(WarmpodError, match=r"each needs 2 GPUs, and it has 1\. With --nnodes"):
        render(vllm_flags="-tp 4 --nnodes 2")


@pytest.mark.parametrize(
    ("settings", "instances"),
    [
        ({}, 2),
        ({"pods": 2, "max_pods": 8}, 3),
        ({"pods": 20}, 21),
        ({"pods": 4, "pods_per_gpu": 2}, 3),
        ({"instance_type": "p5.48xlarge", "pods": 5, "vllm_flags": "-tp 2"}, 3),
        ({"instance_type": "p5.48xlarge", "pods": 2, "vllm_flags": "-tp 8 -pp 2 --nnodes 2"}, 5),
        ({"instance_type": "g99.xlarge", "pods": 8}, 2),
        ({"instance_type": "m7i.4xlarge", "device": "cpu", "pods": 3}, 4),
    ],
)
def test_routers_scale_over_the_instances_that_the_pods_need_anyway(render, settings, instances):
    [command] = yaml.safe_load(render(**settings))["head_start_ray_commands"]
    on_the_head = load_config(None, json.loads(shlex.split(command)[-1]))
    assert min_instances(on_the_head) == instances
    assert (on_the_head.min_routers, on_the_head.router_limit) == (2, min(instances, 8))
