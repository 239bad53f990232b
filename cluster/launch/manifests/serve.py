"""For a Ray cluster that exists already."""

from cluster.config.credentials import FOLDER_VARIABLE
from cluster.config.settings import Config
from cluster.launch.manifests.common import for_a_fleet, needed_secrets, pods_secrets, to_yaml, with_device
from cluster.launch.serve_file import serve_config


def render(config: Config) -> str:
    config, _ = for_a_fleet(config, nodes=1)
    config = config.with_groups(map(with_device, config.groups))
    config.redis = config.redis or "${WARMPOD_REDIS_URL}"
    everywhere = [name for name in needed_secrets(config) if name in pods_secrets(config)]
    comment = [
        "Deploy it, and each later change, with: serve deploy FILE",
        f"Every node needs warmpod and vLLM, and in Ray's environment: {', '.join(everywhere)}",
    ]
    if keys := [name for name in needed_secrets(config) if name not in everywhere]:
        comment.append(f"Only the head needs these, best as files in {FOLDER_VARIABLE}: {', '.join(keys)}")
    return to_yaml(comment, serve_config(config))
