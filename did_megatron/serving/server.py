"""Uvicorn, made to drop a client that stalls, and to answer every request that it has taken before it stops."""

import asyncio
import socket
import time
from types import FrameType

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from did_megatron.console import say
from did_megatron.serving import app
from did_megatron.serving.access import AccessRules
from did_megatron.serving.batcher import Batcher


class _Connection(H11Protocol):
    """Closes a connection whose headers are late. Uvicorn would wait for them for ever."""

    _timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._timer = self.loop.call_later(app.CLIENT_SECONDS, self._close_if_idle)
        super().connection_made(transport)

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(app.CLIENT_SECONDS, self._close_if_idle)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


class DrainingServer(uvicorn.Server):
    """At SIGTERM or Ctrl-C it stops listening, and finishes its requests. Ctrl-C after that ends them with a 503."""

    def __init__(self, batcher: Batcher, name: str, access: AccessRules) -> None:
        super().__init__(uvicorn.Config(app.create_app(batcher, name, access), log_level="warning", http=_Connection))
        self._batcher = batcher
        self._is_interrupted = False

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        with self._batcher.running():
            await super().serve(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        if self.force_exit and not self._is_interrupted:  # uvicorn would cancel the requests, which gives 500s
            self.force_exit = False
            self._is_interrupted = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if samples := sum(self._batcher.counts().values()):
            say(f"stopping once {samples:,} samples are finished; Ctrl-C gives them up")
        draining = asyncio.create_task(self._drain())
        await super().shutdown(sockets)
        draining.cancel()

    async def _drain(self) -> None:
        """Waits for the model however long it takes, and then for a limited time for clients that do not read."""
        last_busy = time.monotonic()
        while not self._is_interrupted and time.monotonic() < last_busy + app.CLIENT_SECONDS:
            await asyncio.sleep(0.1)
            if any(self._batcher.counts().values()):
                last_busy = time.monotonic()
        self._batcher.close()
        await asyncio.sleep(1)  # in which the 503s are sent
        for connection in list(self.server_state.connections):
            connection.transport.abort()
