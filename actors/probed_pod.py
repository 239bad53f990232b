"""A pod that tells a readiness probe on its node whether it serves."""

import os
from pathlib import Path

from actors.pod_actor import PodActor
from cluster.launch.serve_file import READY_FILE_VARIABLE


class ProbedPodActor(PodActor):
    async def check_health(self) -> None:
        """Serve calls this only once the model has loaded. The file's age tells a probe when the pod has gone."""
        await super().check_health()
        if ready_file := os.environ.get(READY_FILE_VARIABLE):
            Path(ready_file).touch()
