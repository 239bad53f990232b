"""The router's speed and memory, as ratios within one run: python -m scripts.bench_speed [PART ...]"""

import argparse
import os
import tempfile
from pathlib import Path

import uvloop

from cluster.cli.tiny_model import write_tiny_model
from cluster.launch.ray_cluster import LOOPBACK_ONLY, NO_REPORTS
from scripts.speed import inside, reloading, served, starting
from scripts.speed.common import TOKENIZER

PARTS = {
    "render": inside.render,
    "decide": inside.decide,
    "events": inside.events,
    "reload": reloading.reload,
    "hook": inside.hook,
    "start": starting.start,
    **dict.fromkeys(served.MEASURES),
}


async def main(parts):
    os.environ |= NO_REPORTS | LOOPBACK_ONLY
    with tempfile.TemporaryDirectory() as name:
        write_tiny_model("gdn", Path(name, "model"), TOKENIZER)
        for part in filter(PARTS.get, parts):
            await PARTS[part](Path(name))
        if on_a_cluster := [part for part in parts if part in served.MEASURES]:
            await served.measure(Path(name), on_a_cluster)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"of {', '.join(PARTS)}")
    uvloop.run(main(parser.parse_args().parts))
