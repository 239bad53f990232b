"""Refuses prefill and decode groups that could not work together.

It knows only the settings. When pods run, status compares what their caches really are.
"""

from cluster.config.flags import CONNECTOR_FLAGS, flag_json, flag_names, flag_value
from cluster.config.settings import Config, Group
from cluster.errors import WarmpodError

# Flags that change the bytes of a cache, by their spellings, with the value that vLLM takes if they are left out.
CACHE_FLAGS: dict[tuple[str, ...], str | None] = {
    ("--tensor-parallel-size", "-tp"): "1",
    ("--pipeline-parallel-size", "-pp"): "1",
    ("--decode-context-parallel-size", "-dcp"): "1",
    ("--prefill-context-parallel-size", "-pcp"): "1",
    ("--dtype",): "auto",
    ("--kv-cache-dtype",): "auto",
    ("--mamba-cache-dtype",): "auto",
    ("--mamba-ssm-cache-dtype",): "auto",
    ("--quantization", "-q"): None,
    ("--block-size",): None,
    ("--mamba-block-size",): None,
    ("--prefix-match-unit",): None,
}
POOLLESS_FLAGS = {*CONNECTOR_FLAGS, "--no-enable-prefix-caching"}


def check_roles(config: Config) -> None:
    for group in config.all_groups:
        _refuse_own_split(group)
        if group.role:
            _check_partners(config, group)


def _refuse_own_split(group: Group) -> None:
    kv_role = flag_json(group.flags, "--kv-transfer-config").get("kv_role")
    if kv_role in ("kv_producer", "kv_consumer"):
        raise WarmpodError(
            f"The group `{group.name}` has a KV connector with the role {kv_role}, and routers pair no such pods. "
            "Remove --kv-transfer-config, and give one group `role: prefill` and another `role: decode`."
        )


def _check_partners(config: Config, group: Group) -> None:
    has_role = f"The group `{group.name}` has `role: {group.role}`"
    if reason := _why_no_pool(config, group):
        raise WarmpodError(f"{has_role}, which needs restores from other pods, but {reason}.")
    partners = [other for other in config.all_groups if other.model == group.model and other.role != group.role]
    if not partners:
        other_role = "decode" if group.role == "prefill" else "prefill"
        raise WarmpodError(f"{has_role}, so {group.model} also needs a group with `role: {other_role}` or no role.")
    reasons = [_why_no_pool(config, other) or _difference(group, other) for other in partners]
    if all(reasons):
        raise WarmpodError(f"{has_role}, but no other group can share its cache: {'; '.join(map(str, reasons))}.")


def _why_no_pool(config: Config, group: Group) -> str | None:
    if config.tier == "off":
        return "`tier` is off"
    if not config.peer_restore:
        return "`peer_restore` is off"
    if group.device == "310p":
        return f"`{group.name}` runs on the 310P, which refuses every KV connector"
    for flag in flag_names(group.flags) & POOLLESS_FLAGS:
        return f"{flag} leaves `{group.name}` without the pooled cache"
    return None


def _difference(group: Group, other: Group) -> str | None:
    if group.device and other.device and group.device != other.device:
        return f"`{group.name}` runs on {group.device} and `{other.name}` on {other.device}"
    for spellings, default in CACHE_FLAGS.items():
        ours, theirs = (flag_value(each.flags, *spellings) or default for each in (group, other))
        if ours != theirs:
            return f"{spellings[0]} is {ours or 'unset'} in `{group.name}` and {theirs or 'unset'} in `{other.name}`"
    return None
