"""What a rank that is ready says of itself in its lease."""

import os
from argparse import Namespace
from typing import Any

from msgspec.structs import replace

from cluster.protocol.pod_info import Cors, PodInfo, TraceExport
from cluster.protocol.reports import Hello


def describe_rank(info: PodInfo, args: Namespace, engine: Any, hello: Hello) -> PodInfo:
    notes = []
    problems = hello.problems
    if not engine.vllm_config.cache_config.enable_prefix_caching:
        notes = ["Prefix caching is off for this model, so requests are routed by load."]
        problems = []
    if "generate" in info.tasks and not args.enable_auto_tool_choice:
        notes.append("Tool calls are off. To turn them on, add: -- --enable-auto-tool-choice --tool-call-parser NAME")
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc")  # as vLLM reads it (tracing/otel.py)
    return replace(
        info,
        state="ready",
        pid=os.getpid(),
        names=(*(args.served_model_name or [info.model]), *(adapter.name for adapter in args.lora_modules or ())),
        cors=Cors(
            tuple(args.allowed_origins),
            tuple(args.allowed_methods),
            tuple(args.allowed_headers),
            args.allow_credentials,
        ),
        traces=TraceExport(args.otlp_traces_endpoint, protocol) if args.otlp_traces_endpoint else None,
        context_tokens=engine.model_config.max_model_len,
        slots=engine.vllm_config.scheduler_config.max_num_seqs,
        has_priorities=engine.vllm_config.scheduler_config.policy == "priority",
        keep_alive_s=getattr(args, "sse_keep_alive_interval", 0),
        layout=hello.layout,
        can_pin=hello.layout is not None,
        pool=hello.pool,
        probes=hello.probes,
        problems=(*info.problems, *problems),
        notes=(*info.notes, *notes),
    )
