"""The `warmpod` command. Ray, vLLM and torch are imported only by the commands that need them."""

import json
import signal
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from cluster import __version__
from cluster.cli import changing, simulate
from cluster.cli.demo import send_traffic, writing_model
from cluster.cli.logs import print_log
from cluster.cli.remote import LOCAL_URL, AdminKey, AsJson, Remote, Url, ViewKey
from cluster.cli.table import new_console, new_table, print_explanation, print_findings, print_status
from cluster.cli.usage import usage
from cluster.cli.verify import verify as run_checks
from cluster.cli.watch import watch_status
from cluster.config.config_file import load_config
from cluster.config.flag_check import check_flags
from cluster.config.importing import importing_for_good
from cluster.config.settings import Config
from cluster.errors import WarmpodError, say
from cluster.launch import preflight
from cluster.launch.doctor.diagnose import diagnose
from cluster.launch.janitor import folder_with_janitor
from cluster.launch.local import running_cluster
from cluster.launch.manifests import kuberay, ray_up
from cluster.launch.manifests import serve as serve_target
from cluster.launch.origin import load_with_origin
from cluster.launch.processes import STOP_SIGNALS, free_port
from cluster.launch.waiting import base_url

LAST_USAGE_S = 0.5  # for the routers to save the usage of their last requests

app = typer.Typer(
    help="Serve an LLM from several vLLM pods, routed by the exact cached prefix.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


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


deploy = typer.Typer(help="Launch a fleet.", no_args_is_help=True)
app.add_typer(deploy, name="deploy")
app.add_typer(changing.app)
app.add_typer(simulate.app)
app.command()(usage)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"warmpod {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print warmpod's version.")] = False,
) -> None:
    pass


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
    if model is None and config is None:
        raise WarmpodError("Give a model (`warmpod serve MODEL`) or a config file (`warmpod serve --config FILE`)")
    overrides = {name: value for name, value in context.params.items() if name != "config"}
    settings, origin = load_with_origin(config, overrides | {"vllm_flags": context.obj})
    with running_cluster(settings, say, origin) as running:
        _serve_until_stopped(running)


@app.command()
def demo(
    keep: Annotated[bool, Option("--keep", help="Leave the cluster running.")] = False,
    port: Annotated[int | None, Option(help="Default: 8000 with --keep, or else any free port.")] = None,
) -> None:
    """Start two pods of a tiny hybrid model, send chats that share prefixes, and print the hit table."""
    port = port or (8000 if keep else free_port())
    preflight.check_port("127.0.0.1", port)
    preflight.check_vllm()
    with folder_with_janitor("warmpod-demo-") as folder, writing_model(str(folder)) as await_model:
        say("Writing a tiny Gated DeltaNet hybrid with random weights")
        flags = ["--served-model-name", "demo", "--enforce-eager", "--kv-cache-memory-bytes", "256M"]
        flags += ["--gpu-memory-utilization", "0.2"]
        settings = {"model": str(folder), "pods": 2, "pods_per_gpu": 2, "port": port, "vllm_flags": flags}
        settings["state_dir"] = f"{folder}/state"  # or else its usage would join a real cluster's
        with running_cluster(load_config(None, settings), say, await_model=await_model) as running:
            print_status(send_traffic(running, "demo", say))
            if keep:
                _serve_until_stopped(running)


@app.command()
def status(
    url: Url = LOCAL_URL,
    key: ViewKey = None,
    as_json: AsJson = False,
    watch: Annotated[bool, Option("--watch", help="Keep it current until Ctrl-C.")] = False,
) -> None:
    """Print each pod's hit rates, why tokens were computed, and what to change."""
    answer = Remote(url, key).status()
    if watch:
        watch_status(Remote(url, key), as_json)
    elif as_json:
        print(json.dumps(answer, indent=2))
    else:
        print_status(answer)


@app.command()
def explain(
    file: Annotated[
        typer.FileBinaryRead, Argument(help="A chat or completion body as JSON; - is standard input.")
    ] = "-",  # type: ignore[assignment]
    url: Url = LOCAL_URL,
    key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """Show each pod's hit, limiting group and cost for a request. Nothing is run."""
    try:
        body = json.load(file)
    except ValueError as error:
        raise WarmpodError(f"{file.name} is not JSON: {error}") from error
    answer = Remote(url, key).json("/warmpod/explain", body)
    if as_json:
        print(json.dumps(answer, indent=2))
    else:
        print_explanation(answer)


@app.command()
def logs(
    pod: str,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on printing until the pod is gone.")] = False,
    url: Url = LOCAL_URL,
    key: AdminKey = None,
) -> None:
    """Print a pod's engine log, also after it has died."""
    print_log(Remote(url, key), pod, follow)


@app.command()
def verify(url: Url = LOCAL_URL, key: AdminKey = None) -> None:
    """Check exact hits, restores and output on each pod of a live cluster."""
    table = new_table(("Pod", "Check", "Result", "Detail"), text_columns=4)
    failed = False
    for result in run_checks(Remote(url, key)):
        say(f"{result.pod}: {result.check}")
        table.add_row(
            result.pod, result.check, {True: "pass", False: "FAIL", None: "n/a"}[result.passed], result.detail
        )
        failed |= result.passed is False
    new_console().print(table)
    raise typer.Exit(int(failed))


@app.command()
def doctor(
    config: Annotated[Path | None, Option(help="A YAML file of settings, for its ports, Redis and device.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check whether this node can run a pod. It loads no model and installs nothing."""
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
    settings = load_config(config, {})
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
    preflight.check_vllm()
    with importing_for_good():
        from cluster.cli.tiny_model import write_tiny_model

    write_tiny_model(kind, folder, tokenizer)


def _serve_until_stopped(config: Config) -> None:
    say(f"Ready: {base_url(config)}/v1, with a dashboard at {base_url(config)}/dashboard (Ctrl-C stops it)")
    with suppress(KeyboardInterrupt):
        while True:
            time.sleep(60)
    say("Stopping")
    with suppress(KeyboardInterrupt):
        time.sleep(LAST_USAGE_S)


def main() -> None:
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    try:
        app(words[:split], obj=words[split + 1 :])
    except WarmpodError as error:
        say(f"warmpod: {error}")
        sys.exit(1)
