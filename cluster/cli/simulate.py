"""`warmpod simulate`."""

from dataclasses import fields
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from cluster.cli.trace import trace as trace_command
from cluster.sim.estimate.gpus import GPUS
from cluster.sim.setup import TTFT_GOAL_S, Setup

MAX_SESSIONS = 100_000


class TimeUnit(StrEnum):
    SECONDS = "s"
    MILLISECONDS = "ms"


UNIT_S = {TimeUnit.SECONDS: 1.0, TimeUnit.MILLISECONDS: 0.001}

app = typer.Typer()
app.command(name="trace")(trace_command)


@app.command()
def simulate(
    context: typer.Context,
    trace: Annotated[Path, Argument(help="A file or a folder: ours, Mooncake's, Bailian's, aiperf's or agents'.")],
    pods: Annotated[int, Option(min=1)] = Setup.pods,
    prefill_pods: Annotated[int, Option(min=0, help="Of --pods. The others then decode.")] = Setup.prefill_pods,
    rate: Annotated[float | None, Option(min=1e-6, help="Requests a second. Default: the trace's own.")] = None,
    sessions: Annotated[
        int | None, Option(min=1, max=MAX_SESSIONS, help="A closed loop of so many agents, in place of --rate.")
    ] = None,
    policy: Annotated[list[str] | None, Option(help="Replay only this one; may be repeated.")] = None,
    capacity: Annotated[bool, Option("--capacity", help="Also find each policy's highest load.")] = False,
    size: Annotated[bool, Option("--size", help="Find how many pods, with how much memory, the load needs.")] = False,
    ttft_goal_s: Annotated[float, Option(min=1e-6, help="For the P90 time to the first token.")] = TTFT_GOAL_S,
    tbt_goal_s: Annotated[
        float | None, Option(help="For the P99 time between tokens. With it, --size says whether to use roles.")
    ] = None,
    plot: Annotated[Path | None, Option(help="Also draw the table in this SVG file.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    model: Annotated[
        str | None, Option(help="With --gpu, estimate the engine's figures from this model's config.json.")
    ] = None,
    gpu: Annotated[str | None, Option(help=f"One of {', '.join(GPUS)}.")] = None,
    trace_block_tokens: Annotated[
        int | None, Option(min=1, max=1 << 24, help="The tokens of each hash id, where they are not the format's.")
    ] = None,
    trace_time_unit: Annotated[
        TimeUnit | None, Option(help="Of the trace's times, where it is not the format's.")
    ] = None,
    pages: Annotated[int, Option(min=1, help="In each pod's device cache.")] = Setup.pages,
    page_tokens: Annotated[int, Option(min=1)] = Setup.page_tokens,
    mamba_groups: Annotated[int, Option(min=0, help="For each of attention; 0 for no Mamba.")] = Setup.mamba_groups,
    host_ratio: Annotated[float, Option(min=0, help="Memory behind the devices, over theirs.")] = Setup.host_ratio,
    disk_ratio: Annotated[float, Option(min=0, help="Disk over device, for +disk policies.")] = Setup.disk_ratio,
    prefill_tokens_per_s: Annotated[float, Option(min=1, help="At a prompt's start.")] = Setup.prefill_tokens_per_s,
    doubling_tokens: Annotated[
        int, Option(min=1, help="The context at which a token takes twice as long to compute.")
    ] = Setup.doubling_tokens,
    step_s: Annotated[float, Option(min=1e-6)] = Setup.step_s,
    request_step_s: Annotated[float, Option(min=0, help="Added to a step by each request.")] = Setup.request_step_s,
    page_mib: Annotated[float, Option(min=1e-6, help="The size of a page.")] = Setup.page_mib,
    device_gbit_per_s: Annotated[
        float, Option(min=1e-3, help="At which a step reads its answers' pages.")
    ] = Setup.device_gbit_per_s,
    disk_gbit_per_s: Annotated[float, Option(min=1e-3, help="Of each pod's disk.")] = Setup.disk_gbit_per_s,
    bus_gbit_per_s: Annotated[float, Option(min=1e-3, help="From host memory to the device.")] = Setup.bus_gbit_per_s,
    link_gbit_per_s: Annotated[float, Option(min=1e-3, help="Of each pod, each way.")] = Setup.link_gbit_per_s,
    store_gbit_per_s: Annotated[float | None, Option(min=1e-3, help="In all. Default: a link for each pod.")] = None,
    restore_speedup: Annotated[
        float | None, Option(min=1e-3, help="Over prefill, in place of the speeds of the bus and the links.")
    ] = None,
    step_tokens: Annotated[int, Option(min=1, help="The most that one step computes.")] = Setup.step_tokens,
    prefill_step_tokens: Annotated[int | None, Option(min=1, help="On prefill pods. Default: --step-tokens.")] = None,
    split_tokens: Annotated[
        int | None, Option(min=1, help="The least to compute on a prefill pod. Default: a fleet's.")
    ] = None,
    slots: Annotated[int, Option(min=1, help="Running requests on each pod.")] = Setup.slots,
    seed: int = Setup.seed,
) -> None:
    """Replay a trace through warmpod's routing and through baselines, on modelled engines.

    With --model, vLLM's flags follow a --, as in `-- --tensor-parallel-size 4`.
    """
    from cluster.cli.simulating.run import Question, run

    names = (each.name for each in fields(Setup))
    given = {name: context.params[name] for name in names if _is_given(context, name)}
    question = Question(
        trace=trace,
        block_tokens=trace_block_tokens,
        time_unit_s=UNIT_S[trace_time_unit] if trace_time_unit else None,
        given=given,
        model=model,
        gpu=gpu,
        vllm_flags=context.obj or [],
        rate=rate,
        sessions=sessions,
        policies=policy or [],
        capacity=capacity,
        size=size,
        ttft_goal_s=ttft_goal_s,
        tbt_goal_s=tbt_goal_s,
        plot=plot,
        as_json=as_json,
    )
    run(question)


def _is_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"
