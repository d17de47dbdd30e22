"""Uvicorn, made to drop a client that stalls, and to answer every request that it has taken before it stops."""

import asyncio
import socket
import time
from types import FrameType

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from did_megatron.console import say
from did_megatron.serving import app as routes
from did_megatron.serving.batcher import Batcher

_TICK_SECONDS = 0.1


class _Connection(H11Protocol):
    """Uvicorn's own waits for ever for a client that has sent nothing, or only a part of its headers."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()

    def on_response_complete(self) -> None:
        self._await_request()
        super().on_response_complete()

    def _await_request(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(routes.PATIENCE_SECONDS, self._close_if_idle)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer:
            self._timer.cancel()

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


class DrainingServer(uvicorn.Server):
    """At SIGTERM or Ctrl-C it stops listening, and finishes its requests. Ctrl-C after that ends them with a 503."""

    def __init__(self, app: FastAPI, batcher: Batcher) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", http=_Connection))
        self._batcher, self._is_hurried = batcher, False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        if self.force_exit and not self._is_hurried:  # uvicorn would cancel the requests, which gives 500s
            self.force_exit, self._is_hurried = False, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if samples := sum(self._batcher.counts().values()):
            say(f"stopping once {samples:,} samples are finished; Ctrl-C gives them up")
        watcher = asyncio.create_task(self._drain())
        await super().shutdown(sockets)
        watcher.cancel()

    async def _drain(self) -> None:
        """Waits for the model however long it takes, and then for a while for clients that do not read."""
        last_busy = time.monotonic()
        while not self._is_hurried and time.monotonic() < last_busy + routes.PATIENCE_SECONDS:
            await asyncio.sleep(_TICK_SECONDS)
            if any(self._batcher.counts().values()):
                last_busy = time.monotonic()
        self._batcher.abandon()
        await asyncio.sleep(10 * _TICK_SECONDS)  # in which the refusals are sent
        for connection in list(self.server_state.connections):
            connection.transport.abort()
