"""Works around two faults of Wine 8, as the emulated Python's sitecustomize."""

import _winapi
import asyncio


class PollingLoop(asyncio.SelectorEventLoop):
    """An ordinary loop can miss a wake-up, and Zarr then waits for ever."""

    def __init__(self) -> None:
        super().__init__()
        self._poll()

    def _poll(self) -> None:
        self.call_later(0.05, self._poll)


asyncio.new_event_loop = PollingLoop
del _winapi.CopyFile2  # Wine lacks it, and shutil can do without
