"""warmpod's way into `vllm serve`. vLLM runs `register` in each of its processes, and it changes only a pod's."""

import os
import subprocess
from pathlib import Path

from msgspec import json
from msgspec.structs import replace

from cluster.config.vllm_releases import check_release, installed_version
from cluster.pod.external.engine_processes import ERRORS_VARIABLE, keep_errors, leave_sigterm_to_the_server
from cluster.pod.spec import JOIN_VARIABLE, SPEC_VARIABLE, PodSpec
from cluster.protocol.reports import HOOK_ADDRESS_VARIABLE


def register() -> None:
    if SPEC_VARIABLE in os.environ:
        _register_in_server(_take_spec())
    elif HOOK_ADDRESS_VARIABLE in os.environ:
        from cluster.engine.patches import patch_engine

        patch_engine()
        if ERRORS_VARIABLE in os.environ:
            keep_errors()
            leave_sigterm_to_the_server()
    elif JOIN_VARIABLE in os.environ:
        from cluster.pod.external.start import join_once_parsed

        join_once_parsed()


def _take_spec() -> PodSpec:
    """The spec has the cluster's secret, so the engine's processes must not find it."""
    path = Path(os.environ.pop(SPEC_VARIABLE))
    spec = json.decode(path.read_bytes(), type=PodSpec)
    path.unlink()
    return spec


def _register_in_server(spec: PodSpec) -> None:
    _die_with_supervisor()
    spec.info = replace(spec.info, vllm_version=installed_version())
    if note := check_release(installed_version(), spec.allow_untested_vllm):
        spec.info = replace(spec.info, notes=(*spec.info.notes, note))

    from cluster.pod.configure import configure_once_parsed  # its imports need a release that passed the check

    configure_once_parsed(spec)


def _die_with_supervisor() -> None:
    """Standard input closes when the pod's actor dies, however it dies. The engine's processes share our group.

    A thread would not do: an actor that Ray ends first kills its own children, and so this process alone.
    """
    subprocess.Popen(["/bin/sh", "-c", "read line; kill -9 0"])
