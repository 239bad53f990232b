"""A rendered KubeRay file, and its parts."""

import tempfile
from pathlib import Path

import yaml

from cluster.config.config_file import load_config
from cluster.launch.manifests import kuberay
from tests.support.real import ROOT

EXAMPLES = ["mixed", "kubernetes"]


class Rendered:
    def __init__(self, config_text):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "c.yaml").write_text(config_text)
            self.text = kuberay.render(load_config(Path(folder, "c.yaml"), {}))
        self.documents = list(yaml.load_all(self.text, yaml.CSafeLoader))
        [self.service] = self.of_kind("RayService")
        self.cluster = self.service["spec"]["rayClusterConfig"]
        self.head = self.cluster["headGroupSpec"]
        self.workers = {group["groupName"]: group for group in self.cluster["workerGroupSpecs"]}
        self.groups = {"head": self.head} | self.workers
        self.applications = yaml.safe_load(self.service["spec"]["serveConfigV2"])["applications"]
        self.deployments = {each["name"]: each for app in self.applications for each in app.get("deployments", [])}
        self.templates = {name: group["template"] for name, group in self.groups.items()}
        self.templates |= {each["metadata"]["name"]: each["spec"]["template"] for each in self.of_kind("Deployment")}

    def of_kind(self, kind):
        return [document for document in self.documents if document["kind"] == kind]

    def container(self, name):
        return self.templates[name]["spec"]["containers"][0]

    def variables(self, name):
        return {each["name"]: each.get("value", each.get("valueFrom")) for each in self.container(name)["env"]}

    def selected(self, labels):
        """The names of the templates whose pods have these labels."""
        return [name for name, each in self.templates.items() if labels.items() <= each["metadata"]["labels"].items()]


def rendered(top="", kubernetes="{}"):
    return Rendered(f"model: m\n{top}\nfleet: {{kubernetes: {kubernetes}}}")


def rendered_example(name):
    return Rendered((ROOT / "deploy" / "examples" / f"{name}.yaml").read_text())


def as_pod(name, template):
    metadata = template["metadata"] | {"name": name}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def check_serve_config(text, monkeypatch):
    from ray.serve.schema import ServeDeploySchema

    from actors.app import build

    for variable in ("WARMPOD_SECRET", "WARMPOD_API_KEY", "STORE_PASSWORD"):
        monkeypatch.setenv(variable, "secret")
    monkeypatch.setenv("WARMPOD_REDIS_URL", "redis://127.0.0.1:1")
    for application in ServeDeploySchema.model_validate(yaml.safe_load(text)).applications:
        ingress = build(application.args)._bound_deployment
        others = ingress.init_args[-1] if application.args["part"] == "routers" else []
        built = {ingress.name, *(each._bound_deployment.name for each in others)}
        assert {each.name for each in application.deployments} <= built
