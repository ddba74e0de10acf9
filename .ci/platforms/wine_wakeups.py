"""Makes event loops poll. Under Wine 8 they can miss a wake-up, and Zarr then waits for ever."""

import asyncio


class PollingLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self._poll()

    def _poll(self) -> None:
        self.call_later(0.05, self._poll)


asyncio.new_event_loop = PollingLoop
