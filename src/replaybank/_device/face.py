"""What lets other packages recognise a DeviceReplay without importing PyTorch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from replaybank._device.store import DeviceStore


class OnDevice:
    """The base of DeviceReplay."""

    def __init__(self, store: "DeviceStore") -> None:
        self._device_store = store


def device_store_of(replay: OnDevice) -> "DeviceStore":
    """The store behind a DeviceReplay. This is the other packages' one way in."""
    return replay._device_store
