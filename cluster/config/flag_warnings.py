"""Says which of a group's flags vLLM takes, but turn off a part of warmpod."""

from collections.abc import Iterable, Iterator

from cluster.config.flags import HASH_ALGORITHM, HASH_FLAG, flag_of_each_word, flag_value, usual_name
from cluster.config.settings import Group

CACHING_ON = "--enable-prefix-caching"
CACHING_OFF = "--no-enable-prefix-caching"


def flag_warnings(groups: Iterable[Group]) -> list[str]:
    """Groups inherit flags, so each warning is given once, with all the groups that it is about."""
    names: dict[str, list[str]] = {}
    for group in groups:
        for loss in _losses(group.flags):
            names.setdefault(loss, []).append(f"`{group.name}`")
    return [f"The pods {', '.join(each)}: {loss}" for loss, each in names.items()]


def _losses(flags: list[str]) -> Iterator[str]:
    switches = [name for name in map(usual_name, flag_of_each_word(flags)) if name in (CACHING_ON, CACHING_OFF)]
    if switches and switches[-1] == CACHING_OFF:
        yield f"{CACHING_OFF} turns off routing by prefix and the pooled cache, so every prompt is computed in full."
    elif flag_value(flags, HASH_FLAG) not in (None, HASH_ALGORITHM):
        yield f"{HASH_FLAG} turns off routing by prefix, which needs {HASH_ALGORITHM}."
