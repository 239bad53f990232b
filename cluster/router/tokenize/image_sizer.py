"""Finds the placeholder for an image of some size, by giving the model's processor a blank one."""

import asyncio
import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from cachetools import LRUCache

from cluster.protocol.placeholders import pack_placeholder
from cluster.router.tokenize.image_expansions import Expansions
from cluster.router.tokenize.image_header import Size

USUAL_SIZE = (1024, 768)
# The processor's time and memory grow with the image. A larger one is left for a pod to report.
MAX_PIXELS = 1 << 22
MAX_SIDE_PIXELS = 8192
MAX_SIZES = 10_000
MAX_WAITING = 2

log = logging.getLogger(__name__)


class ImageSizer:
    """One thread does all the work, and a request that would wait long for it goes without."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self.expansions = Expansions(processor)
        self.usual = self._measure(USUAL_SIZE)  # there is none if this model's images cannot be followed
        self._thread = ThreadPoolExecutor(1, "image-sizer")
        self._placeholders: LRUCache[Size, Future[bytes | None]] = LRUCache(MAX_SIZES)
        self._waiting: list[Future[bytes | None]] = []
        self._lock = threading.Lock()

    def knows(self, size: Size) -> bool:
        return size in self._placeholders

    async def placeholder(self, size: Size) -> bytes | None:
        if size[0] * size[1] > MAX_PIXELS or max(size) > MAX_SIDE_PIXELS:
            return None
        with self._lock:
            if (future := self._placeholders.get(size)) is None:
                self._waiting = [each for each in self._waiting if not each.done()]
                if len(self._waiting) >= MAX_WAITING:
                    return None
                future = self._placeholders[size] = self._thread.submit(self._measure, size)
                self._waiting.append(future)
        return await asyncio.shield(asyncio.wrap_future(future))  # other requests may wait for the same

    def _measure(self, size: Size) -> bytes | None:
        from PIL import Image
        from vllm.multimodal.processing.context import TimingContext
        from vllm.multimodal.processing.inputs import ProcessorInputs
        from vllm.utils.torch_utils import set_default_torch_num_threads

        try:
            items = self.processor.info.parse_mm_data({"image": [Image.new("RGB", size)]})
            with set_default_torch_num_threads(1):
                result = self.processor._cached_apply_hf_processor(ProcessorInputs([], items), TimingContext(False))
        except Exception as error:  # each model's processor refuses a size, or all images, in its own way
            log.info("The model's processor refuses an image of %d by %d: %r", *size, error)
            return None
        [updates] = result.prompt_updates["image"]
        return pack_placeholder(self.processor, updates)
