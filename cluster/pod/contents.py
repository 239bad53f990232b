"""Applies the hook's events to a pod's holdings."""

from collections import OrderedDict
from collections.abc import Sequence

from cluster.prefix.holdings import DEVICE, HOST, Holdings
from cluster.protocol.reports import Event

# Some operators' connectors announce stores and never a removal, so their oldest keys are forgotten.
MAX_CONNECTOR_KEYS = 1_000_000
OWN_MEDIA = ("host", "disk")  # routers see them as one tier


class Contents:
    def __init__(self, holdings: Sequence[Holdings]) -> None:
        self._device = holdings[DEVICE]
        self._host = holdings[HOST]
        # Connectors repeat their stores, so behind the device a key counts once for each medium.
        self._behind: OrderedDict[tuple[str, int, int], None] = OrderedDict()

    def apply(self, event: Event) -> None:
        if event.medium != "device":
            self._apply_behind(event)
        elif event.action == "store":
            self._device.store(event.engine_group, event.keys)
        elif event.action == "remove":
            self._device.remove(event.engine_group, event.keys)
        else:
            self._device.clear()

    def _apply_behind(self, event: Event) -> None:
        if event.action == "clear":
            self._behind.clear()
            self._host.clear()
        for key in event.keys:
            place = event.medium, event.engine_group, key
            if event.action == "store" and place not in self._behind:
                self._behind[place] = None
                self._host.store(event.engine_group, [key])
            elif event.action == "remove" and place in self._behind:
                del self._behind[place]
                self._host.remove(event.engine_group, [key])
        while event.medium not in OWN_MEDIA and len(self._behind) > MAX_CONNECTOR_KEYS:
            (_, engine_group, key), _ = self._behind.popitem(last=False)
            self._host.remove(engine_group, [key])
