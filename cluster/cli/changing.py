"""The commands that change a running cluster."""

import json
from typing import Annotated
from urllib.parse import quote

import typer
from typer import Argument, Option

from cluster.cli.remote import LOCAL_URL, AdminKey, AsJson, Remote, Url
from cluster.cli.request_files import read_body_or_prompt
from cluster.cli.table import cache_of, new_console, new_table
from cluster.errors import say

app = typer.Typer()
Pod = Annotated[str, Argument(help="A pod's id, as `warmpod status` gives it.")]


@app.command()
def warm(
    file: Annotated[
        typer.FileBinaryRead,
        Argument(help="A request's body as JSON, or a system prompt as text; - is standard input."),
    ],
    tenant: Annotated[str | None, Option(help="Whose cache to fill. Default: that of the API key.")] = None,
    pod: Annotated[list[str] | None, Option(help="It can be repeated. Default: all of the model's pods.")] = None,
    pin: Annotated[bool, Option("--pin", help="Keep it on the devices, also over replacements.")] = False,
    model: Annotated[str | None, Option(help="The model or adapter, if the file names none.")] = None,
    url: Url = LOCAL_URL,
    key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """Compute a prompt ahead of its requests."""
    body = ({"model": model} if model else {}) | read_body_or_prompt(file)
    remote = Remote(url, key, "Computing the prompt on the pods")
    answer = remote.command("/warmpod/warm", body, tenant=tenant, pod=pod, pin="true" if pin else None)
    if as_json:
        return print(json.dumps(answer, indent=2))
    table = new_table(("Pod", "Was cached", *(["Share of its cache"] if pin else [])), text_columns=1)
    for row in answer["pods"]:
        table.add_row(row["id"], str(row["cached_tokens"]), *([f"{row['pinned_share']:.1%}"] if pin else []))
    outcome = f"A prompt of {answer['prompt_tokens']:,} tokens is warm in {cache_of(tenant)}."
    new_console().print(outcome, table, sep="\n")
    if pin:
        print(f"It is pinned as {answer['pin']}. All pins may take {answer['pin_share']:.0%} of a pod's device cache.")


@app.command()
def unpin(
    pin: Annotated[str, Argument(help="A pin's id, as `warmpod status` gives it.")],
    url: Url = LOCAL_URL,
    key: AdminKey = None,
) -> None:
    """Let a pinned prompt be evicted again."""
    Remote(url, key).command(f"/warmpod/pins/{quote(pin, safe='')}/unpin")
    print(f"The pin {pin} is removed.")


@app.command()
def purge(
    tenant: Annotated[str, Option(help="A tenant's name, or (default) for the API key's cache.")],
    url: Url = LOCAL_URL,
    key: AdminKey = None,
) -> None:
    """Erase one tenant's cache from every pod and from the store."""
    Remote(url, key, "Waiting for the pods and the store to erase the cache").command("/warmpod/purge", tenant=tenant)
    print(f"The cache of {tenant} is purged.")


@app.command()
def scale(
    pods: Annotated[int, Argument(metavar="N")],
    group: Annotated[str | None, Option(help="Needed if the cluster has several.")] = None,
    url: Url = LOCAL_URL,
    key: AdminKey = None,
) -> None:
    """Change the number of pods. Those that go drain first."""
    answer = Remote(url, key).command("/warmpod/scale", pods=pods, group=group)
    print(f"The group {answer['group']} goes from {answer['before']} to {pods} pod(s). `warmpod status` follows it.")


@app.command()
def cordon(pod: Pod, url: Url = LOCAL_URL, key: AdminKey = None) -> None:
    """Send a pod no new requests. It keeps its cache, and others still restore from it."""
    print(f"Pod {_tell_pod(url, key, pod, 'cordon')} gets no new requests.")


@app.command()
def uncordon(pod: Pod, url: Url = LOCAL_URL, key: AdminKey = None) -> None:
    """Send a cordoned pod requests again."""
    print(f"Pod {_tell_pod(url, key, pod, 'uncordon')} gets requests again.")


@app.command()
def drain(pod: Pod, url: Url = LOCAL_URL, key: AdminKey = None) -> None:
    """Let a pod finish its requests and hand its cache over, and then replace it."""
    print(f"Pod {_tell_pod(url, key, pod, 'drain')} is draining, and will be replaced.")


@app.command()
def reload(
    grace: Annotated[float | None, Option(help="The seconds that removed keys go on. Default: key_grace_s.")] = None,
    url: Url = LOCAL_URL,
    key: AdminKey = None,
) -> None:
    """Read the keys, tenants and adapters again from where they came."""
    remote = Remote(url, key, "Waiting for the routers and pods to take the keys and adapters")
    answer = remote.command("/warmpod/reload", grace_s=grace)
    print(f"Tenants: {', '.join(answer['tenants']) or 'none'}")
    if answer["retiring_keys"]:
        print(f"{answer['retiring_keys']} removed key(s) work for at most {answer['grace_s']:g} s more.")
    for name, digest in answer["adapters"].items():
        print(f"The adapter {name} has the content {digest[:12]}.")
    if answer["ignored"]:
        print(f"These have changed too, but need a new launch: {', '.join(answer['ignored'])}")


@app.command()
def join(
    group: Annotated[str | None, Option(help="Needed if there are several external groups.")] = None,
    url: Url = LOCAL_URL,
    key: AdminKey = None,
) -> None:
    """Print the variables that make a `vllm serve` of your own a pod. They hold secrets."""
    answer = Remote(url, key).command("/warmpod/join", group=group)
    for name, value in answer["variables"].items():
        print(f"{name}={value}")
    for note in answer["notes"]:
        say(note)


def _tell_pod(url: str, key: str | None, pod: str, action: str) -> str:
    return str(Remote(url, key).command(f"/warmpod/pods/{quote(pod, safe='')}/{action}")["id"])
