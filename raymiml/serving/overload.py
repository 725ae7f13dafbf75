"""Bound what requests may hold and wait for, so that slow and large ones keep no other waiting."""

import asyncio
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from fastapi import HTTPException, Request

from raymiml.core.limits import MAX_OPEN_REQUESTS
from raymiml.serving import samples

# The bytes of all open requests. A small one is taken all the same.
MAX_HELD_BYTES, SMALL_BYTES = 2**28, 2**18
# An upload may fall so many seconds behind this rate.
MAX_DELAY_SECONDS, MIN_BYTES_PER_SECOND = 10, 10_000
# The most work of a request in each queue but the last, and what one queue may hold.
QUEUE_BOUNDS = (0.1, 1, 10)
MAX_QUEUED_REQUESTS, MAX_QUEUED_WORK = 256, 120


def _busy() -> HTTPException:
    return HTTPException(503, "The server is busy. Try again shortly.", {"Retry-After": "5"})


class Uploads:
    """Receives the requests' bodies, and counts them until they are answered."""

    def __init__(self) -> None:
        self._n_bytes: dict[int, int] = {}

    @asynccontextmanager
    async def received(self, request: Request) -> AsyncIterator[bytes]:
        declared = int(request.headers.get("content-length", "0"))
        samples.require_at_most(declared, samples.MAX_BYTES, "bytes")
        if len(self._n_bytes) >= MAX_OPEN_REQUESTS:
            raise _busy()
        self._n_bytes[id(request)] = 0
        try:
            yield await self._read(request)
        finally:
            del self._n_bytes[id(request)]

    async def _read(self, request: Request) -> bytes:
        """Read a body, and stop as soon as it is too large or too slow."""
        now, body = asyncio.get_running_loop().time, bytearray()
        deadline = now() + MAX_DELAY_SECONDS
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                async for chunk in request.stream():
                    body += chunk
                    self._n_bytes[id(request)] = len(body)
                    samples.require_at_most(len(body), samples.MAX_BYTES, "bytes")
                    if len(body) > SMALL_BYTES and sum(self._n_bytes.values()) > MAX_HELD_BYTES:
                        raise _busy()
                    deadline += len(chunk) / MIN_BYTES_PER_SECOND
                    timeout.reschedule(deadline := min(deadline, now() + MAX_DELAY_SECONDS))
        except TimeoutError:
            cause = f"The body stalled, or came at under {MIN_BYTES_PER_SECOND:,} bytes a second."
            raise HTTPException(408, cause, {"Connection": "close"}) from None
        return bytes(body)


class WorkQueue:
    """Runs one call at a time on a thread of its own, and refuses more than it may hold."""

    def __init__(self) -> None:
        self._works: list[float] = []
        self._turn, self._thread = asyncio.Lock(), ThreadPoolExecutor(1)

    @contextmanager
    def holding(self, work: float) -> Iterator[None]:
        """Count a request as queued for as long as the block lasts."""
        if len(self._works) >= MAX_QUEUED_REQUESTS or sum(self._works) >= MAX_QUEUED_WORK:
            raise _busy()
        self._works.append(work)
        try:
            yield
        finally:
            self._works.remove(work)

    async def run(self, work: float, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function in its turn. If the client hangs up before that, it is dropped."""
        with self.holding(work):
            await self._turn.acquire()
            call = asyncio.wrap_future(self._thread.submit(function, *arguments))
            # A thread cannot be cancelled, so the turn lasts until the call has ended.
            call.add_done_callback(lambda _: self._turn.release())
            return await asyncio.shield(call)


class QueuesByWork:
    """Queues that run side by side, so that a request waits only behind ones of its own size."""

    def __init__(self) -> None:
        self._queues = [WorkQueue() for _ in range(len(QUEUE_BOUNDS) + 1)]
        self.lightest = self._queues[0]

    def queue_for(self, work: float) -> WorkQueue:
        return self._queues[bisect_left(QUEUE_BOUNDS, work)]
