"""Turns the arguments of `vllm serve` into a pod's, before vLLM builds the engine."""

import os
from argparse import Namespace
from typing import Any

from msgspec.structs import replace
from vllm.config import KVEventsConfig
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.platforms import current_platform

from cluster.config.patching import replace_name
from cluster.config.vllm_app import stop_at_first_bad_item
from cluster.config.vllm_args import add_cache_defaults, add_model_defaults
from cluster.engine.kv_role import keep_embeds_opt_in
from cluster.engine.rendezvous import keep_rendezvous_private
from cluster.pod.device_turn import wait_for_turn
from cluster.pod.pool_args import add_pool
from cluster.pod.rank import hook_addresses, open_hooks
from cluster.pod.server import Launch
from cluster.pod.spec import PodSpec
from cluster.protocol.accepting import accept_in_bulk
from cluster.protocol.heartbeat import CONFIGURING, HEARTBEAT_VARIABLE, LOADING, WAITING, open_heartbeat
from cluster.protocol.reports import HOOK_ADDRESS_VARIABLE, NO_HOOK_VARIABLE


def configure_once_parsed(spec: PodSpec) -> None:
    """vLLM shows its arguments to no plugin, and a pod's defaults depend on the model that they name."""

    def configure_and_validate(command: Any, args: Namespace) -> None:
        configure(args, spec)
        validate(command, args)

    validate = replace_name(ServeSubcommand, "validate", configure_and_validate)


def configure(args: Namespace, spec: PodSpec) -> None:
    heartbeat = open_heartbeat(os.environ[HEARTBEAT_VARIABLE])
    heartbeat.phase = CONFIGURING
    if not spec.info.external:
        _serve_plain_http(args, spec)
    _configure_engine(args, spec)
    if spec.node_rank:
        # No server on this node says how far it has read, so an engine would wait for one in vain.
        del os.environ[HEARTBEAT_VARIABLE]
        return
    stop_at_first_bad_item()
    accept_in_bulk()
    if len(spec.info.nodes) <= 1 and not spec.info.external:
        keep_rendezvous_private(os.environ["VLLM_RPC_BASE_PATH"])
    heartbeat.phase = WAITING
    end_turn = wait_for_turn()
    heartbeat.phase = LOADING
    args.warmpod = Launch(spec, heartbeat, open_hooks(hook_addresses(spec)), end_turn)


def _serve_plain_http(args: Namespace, spec: PodSpec) -> None:
    """Routers reach a pod at one Python server, whichever frontend the operator's flags ask for."""
    args.uds = args.ssl_keyfile = args.ssl_certfile = None
    args.grpc = args.enable_ssl_refresh = False
    args.headless = spec.node_rank > 0
    args.api_server_count = 0 if args.headless else 1
    args.disable_uvicorn_access_log = True


def _configure_engine(args: Namespace, spec: PodSpec) -> None:
    args.model = args.model_tag
    model_config = add_model_defaults(args, spec.flags)
    add_cache_defaults(args, model_config, spec.fine_unit and spec.has_hook)
    args.kv_events_config = args.kv_events_config or KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    hardware = "cpu" if current_platform.is_cpu() else current_platform.get_device_name()
    spec.info = replace(spec.info, hardware=hardware)
    if note := add_pool(args, model_config, spec.pool, f"{spec.info.device} {hardware}"):
        spec.info = replace(spec.info, notes=(*spec.info.notes, note))
    keep_embeds_opt_in()
    os.environ[HOOK_ADDRESS_VARIABLE] = "\n".join(hook_addresses(spec))
    if not spec.has_hook:
        os.environ[NO_HOOK_VARIABLE] = "1"
