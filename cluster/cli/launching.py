"""The commands that start a cluster, or prepare for one.

Each imports what it needs when it runs. The settings, Redis's client and the launch code would slow every
other command down.
"""

import json
import time
from contextlib import suppress
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from cluster.cli.remote import AsJson
from cluster.cli.table import print_findings, print_status
from cluster.config.importing import importing_for_good
from cluster.errors import WarmpodError, said_if_slow, say

if TYPE_CHECKING:
    from cluster.config.settings import Config

LAST_USAGE_S = 0.5  # for the routers to save the usage of their last requests

app = typer.Typer()
deploy = typer.Typer(help="Launch a fleet.", no_args_is_help=True)
app.add_typer(deploy, name="deploy")


class Kind(StrEnum):
    gdn = "gdn"
    mamba2 = "mamba2"
    moe = "moe"
    window = "window"
    attention = "attention"
    vision = "vision"


class Target(StrEnum):
    ray_up = "ray-up"
    kuberay = "kuberay"
    serve = "serve"


@app.command()
def serve(
    context: typer.Context,
    model: Annotated[str | None, Argument(help="A Hugging Face name or a folder.", show_default=False)] = None,
    config: Annotated[Path | None, Option(help="A YAML file of settings; flags win over it.")] = None,
    pods: Annotated[int | None, Option(help="Default: as many as the GPUs allow, or one on a CPU.")] = None,
    routers: Annotated[int | None, Option(help="Default: one, and more as their load grows.")] = None,
    host: Annotated[str | None, Option(help="Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(help="Default: 8000.")] = None,
    redis: Annotated[str | None, Option(help="A Redis URL for the index. Default: start one.")] = None,
    ray: Annotated[str | None, Option(help="The address of a running Ray cluster. Default: start one.")] = None,
    tier: Annotated[
        str | None,
        Option(help="off, host, or a shared store: a folder, or Redis URLs with commas between. Default: start one."),
    ] = None,
    api_key: Annotated[str | None, Option(help="The key for inference. Or set WARMPOD_API_KEY.")] = None,
    admin_key: Annotated[str | None, Option(help="The key for admin routes. Or set WARMPOD_ADMIN_KEY.")] = None,
    view_key: Annotated[str | None, Option(help="A key that only reads figures. Or set WARMPOD_VIEW_KEY.")] = None,
    access_log: Annotated[str | None, Option(help="A file that gets a JSON line for each request, or -.")] = None,
    allow_no_key: Annotated[bool | None, Option("--allow-no-key", help="Serve beyond loopback with no key.")] = None,
    resume_streams: Annotated[
        bool | None, Option("--resume-streams", help="Go on with a broken stream on another pod.")
    ] = None,
    stored_responses: Annotated[int | None, Option(help="How many each pod keeps for previous_response_id.")] = None,
    placement: Annotated[bool | None, Option(help="Tell pods where to keep checkpoints. Default: on.")] = None,
    record: Annotated[str | None, Option(help="Append each request's hashes to this file, for `simulate`.")] = None,
) -> None:
    """Run a cluster in the foreground. Flags after -- go to vLLM."""
    from cluster.launch.local import running_cluster
    from cluster.launch.origin import load_with_origin
    from cluster.launch.waiting import base_url

    if model is None and config is None:
        raise WarmpodError("Give a model (`warmpod serve MODEL`) or a config file (`warmpod serve --config FILE`)")
    overrides = {name: value for name, value in context.params.items() if name != "config"}
    settings, origin = load_with_origin(config, overrides | {"vllm_flags": context.obj})
    _warn_of_flags(settings)
    say("Checking the model and this node")
    with running_cluster(settings, say, origin) as running:
        _serve_until_stopped(base_url(running))


@app.command()
def demo(
    keep: Annotated[bool, Option("--keep", help="Leave the cluster running.")] = False,
    port: Annotated[int | None, Option(help="Default: 8000 with --keep, or else any free port.")] = None,
) -> None:
    """Start two pods of a tiny hybrid model, send chats that share prefixes, and print the hit table."""
    from cluster.cli.demo import send_traffic, writing_model
    from cluster.config.config_file import load_config
    from cluster.launch import preflight
    from cluster.launch.janitor import folder_with_janitor
    from cluster.launch.local import running_cluster
    from cluster.launch.processes import free_port
    from cluster.launch.waiting import base_url

    port = port or (8000 if keep else free_port())
    preflight.check_port("127.0.0.1", port)
    preflight.check_ray()
    preflight.check_vllm()
    with folder_with_janitor("warmpod-demo-") as folder, writing_model(str(folder)) as await_model:
        flags = ["--served-model-name", "demo", "--enforce-eager", "--kv-cache-memory-bytes", "256M"]
        flags += ["--gpu-memory-utilization", "0.2"]
        settings = {"model": str(folder), "pods": 2, "pods_per_gpu": 2, "port": port, "vllm_flags": flags}
        settings["state_dir"] = f"{folder}/state"  # or else its usage would join a real cluster's
        with running_cluster(load_config(None, settings), say, await_model=await_model) as running:
            print_status(send_traffic(running, "demo", say))
            if keep:
                _serve_until_stopped(base_url(running))


@app.command()
def doctor(
    config: Annotated[Path | None, Option(help="A YAML file of settings, for its ports, Redis and device.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check whether this node can run a pod. It loads no model and installs nothing."""
    from cluster.config.config_file import load_config
    from cluster.launch.doctor.diagnose import diagnose

    settings = load_config(config, {}) if config else None
    say("Checking this node, which includes loading torch and vLLM")
    diagnosis = diagnose(settings)
    if as_json:
        print(json.dumps(asdict(diagnosis), indent=2))
    else:
        print_findings(diagnosis)
    raise typer.Exit(0 if diagnosis.ok else 1)


@deploy.command()
def render(
    config: Annotated[Path, Option(help="A YAML file of settings.")],
    target: Annotated[Target, Option(help="`ray up`, KubeRay, or a Ray cluster that exists.")],
    allow_flag: Annotated[
        list[str] | None, Option(metavar="NAME", help="Leave this vLLM flag unchecked. It can be repeated.")
    ] = None,
) -> None:
    """Check the vLLM flags, and print the launch file. It holds no secret."""
    from cluster.launch import preflight

    preflight.check_ray()

    from cluster.config.config_file import load_config
    from cluster.config.flag_check import check_flags
    from cluster.launch.manifests import kuberay, ray_up
    from cluster.launch.manifests import serve as serve_target

    settings = load_config(config, {})
    _warn_of_flags(settings)
    with said_if_slow("Loading vLLM to check the flags"):
        check_flags(settings.groups, allow_flag or [], say)
    renderers = {Target.ray_up: ray_up.render, Target.kuberay: kuberay.render, Target.serve: serve_target.render}
    print(renderers[target](settings), end="")


@app.command()
def tiny_model(
    kind: Kind,
    folder: Annotated[Path, Argument(metavar="DIR")],
    tokenizer: Annotated[str | None, Option(help="A Hugging Face name or a folder. Default: one token a byte.")] = None,
) -> None:
    """Write a four-layer model with random weights, for trying a cluster out."""
    from cluster.launch import preflight

    preflight.check_vllm()
    say(f"Writing a tiny {kind} model with random weights")
    with importing_for_good():
        from cluster.cli.tiny_model import write_tiny_model

    write_tiny_model(kind, folder, tokenizer)


def _warn_of_flags(config: "Config") -> None:
    from cluster.config.flag_warnings import flag_warnings

    for warning in flag_warnings(config.groups):
        say(f"Warning. {warning} Remove the flag unless you mean that.")


def _serve_until_stopped(url: str) -> None:
    say(f"Ready: {url}/v1, with a dashboard at {url}/dashboard (Ctrl-C stops it)")
    with suppress(KeyboardInterrupt):
        while True:
            time.sleep(60)
    say("Stopping")
    with suppress(KeyboardInterrupt):
        time.sleep(LAST_USAGE_S)
