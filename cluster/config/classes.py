"""The classes of requests. One ordering serves the router's queue, the choice of a pod, and a pod's scheduler."""

from typing import Literal

RequestClass = Literal["interactive", "standard", "batch"]
CLASS_HEADER = "x-warmpod-class"
# Between `warmpod batch` and the routers:
WINDOW_HEADER = "x-warmpod-batch-window"  # how many requests at once keep the fleet full
SHARED_BYTES_HEADER = "x-warmpod-shared-bytes"  # later requests' bodies begin with so much of this one's
MAX_FORKS = 3  # numbers in that header
# A class's level. The lower number goes first, as with vLLM's priorities.
INTERACTIVE = 0
STANDARD = 1
BATCH = 2
LEVELS: dict[RequestClass, int] = {"interactive": INTERACTIVE, "standard": STANDARD, "batch": BATCH}
# Batch work evicts other classes' cache only until it has this share of a cache. With none it would never hit.
BATCH_CACHE_SHARE = 0.1
