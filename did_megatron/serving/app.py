"""The routes, and a request's life from its body to its last chunk."""

import asyncio
import contextlib
import html
import json
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from string import Template
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from did_megatron.data_pipeline.chat import ChatFormat
from did_megatron.errors import InputError, first_line
from did_megatron.generation.answers import AnswerReader
from did_megatron.generation.inference import InferenceModel
from did_megatron.serving.access import AccessRules
from did_megatron.serving.batcher import Batcher, Generation, QueueFull, Stopping
from did_megatron.serving.replies import Completion, Insertions, Json, Texts
from did_megatron.serving.requests import ApiError, ChatRequest, CompletionRequest, InsertionsRequest, OpenAiRequest

MAX_BODY_BYTES, _LARGE_BODY_BYTES = 2**20, 2**15
PATIENCE_SECONDS = 20.0  # for a client to send its headers, and again for its body
_STOPPING = "the server was stopped before it could answer"
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"


def create_app(batcher: Batcher, name: str, access: AccessRules) -> FastAPI:
    model, chat = batcher.model, ChatFormat(batcher.model.tokenizer)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "did-megatron"}
    page = _page(model, "" if access.key else name)  # the page needs no key, and the name does
    lanes = defaultdict[tuple[bool, bool], asyncio.Lock](asyncio.Lock)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with batcher.running():
            yield

    async def check_caller(request: Request) -> None:
        access.check_caller(request.headers)

    # FastAPI's own documentation pages load scripts from elsewhere.
    app = FastAPI(openapi_url=None, lifespan=lifespan, dependencies=[Depends(check_caller)])
    for kind in (ApiError, InputError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refusal)

    async def prepared(request: Request, prepare: Callable[[bytes], Any], is_chat: bool = False) -> Any:
        access.check_key(request.headers)
        body = await _body(request)
        # A long text or a chat template can take seconds. Such requests wait for their like, and hold up no others.
        async with lanes[is_chat, len(body) > _LARGE_BODY_BYTES]:
            if await request.is_disconnected():
                raise ClientDisconnect
            return await asyncio.to_thread(prepare, body)

    async def complete(request: Request, asked: OpenAiRequest, reply: Completion) -> Response:
        goes_in_order = model.objective.is_autoregressive
        has_ended = reply.has_ended if goes_in_order and (asked.stops or isinstance(asked, ChatRequest)) else None
        progress = _Progress(batcher, request, reply, asked.seed, asked.stream and goes_in_order, has_ended)
        if asked.stream:
            return progress.streamed()
        async for texts, _ in progress:
            return _json(await asyncio.to_thread(reply.whole, texts))
        raise ClientDisconnect

    @app.get("/")
    async def home() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _POLICY})

    @app.get("/health")
    async def health() -> Response:
        return _json(batcher.counts())

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        access.check_key(request.headers)
        return _json({"object": "list", "data": [card]})

    @app.get("/v1/models/{asked:path}")
    async def one_model(request: Request, asked: str) -> Response:
        access.check_key(request.headers)
        if asked != name:
            raise ApiError(404, f"this server's only model is {name}", "model", "model_not_found")
        return _json(card)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        def prepare(body: bytes) -> tuple[OpenAiRequest, Completion]:
            asked = CompletionRequest.parse(body)
            prompts = asked.templates(model, batcher.places)
            return asked, Completion(model, name, asked, prompts, AnswerReader(None, asked.stops))

        return await complete(request, *await prepared(request, prepare))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        def prepare(body: bytes) -> tuple[OpenAiRequest, Completion]:
            asked = ChatRequest.parse(body)
            asked.check_count(1, batcher.places)
            return asked, Completion(model, name, asked, [asked.template(model, chat)], AnswerReader(chat, asked.stops))

        return await complete(request, *await prepared(request, prepare, is_chat=True))

    @app.post("/v1/insertions")
    async def insertions(request: Request) -> Response:
        def prepare(body: bytes) -> tuple[Insertions, int]:
            asked = InsertionsRequest.parse(body)
            return Insertions(model, name, asked.parsed(model), asked.settings(model)), asked.seed

        reply, seed = await prepared(request, prepare)
        return _Progress(batcher, request, reply, seed, is_watched=True).streamed()

    return app


class _Progress:
    """Queues a request's samples and follows them. They lose their places as soon as the client leaves."""

    def __init__(
        self,
        batcher: Batcher,
        request: Request,
        reply: Completion | Insertions,
        seed: int,
        is_watched: bool,
        has_ended: Callable[..., bool] | None = None,
    ) -> None:
        self._reply, self._news, loop = reply, asyncio.Event(), asyncio.get_running_loop()

        def notify() -> None:
            loop.call_soon_threadsafe(self._news.set)

        self._generation = Generation(reply.templates, reply.settings, seed, notify, is_watched, has_ended)
        try:
            batcher.submit(self._generation)
        except QueueFull:
            raise ApiError(429, "the server's queue is full: try again shortly", code="rate_limit_exceeded") from None
        except Stopping:
            raise ApiError(503, _STOPPING) from None
        request.state.watcher = loop.create_task(self._cancel_on_leaving(batcher, request))

    async def _cancel_on_leaving(self, batcher: Batcher, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":  # which also comes after a finished response
            pass
        batcher.cancel(self._generation)
        self._news.set()

    async def __aiter__(self) -> AsyncIterator[tuple[Texts, bool]]:
        """The latest texts, and whether they are the last, each time there are new ones."""
        generation, is_last = self._generation, False
        while not is_last:
            await self._news.wait()
            self._news.clear()
            is_last = generation.is_done  # before the texts, which the batcher sets first
            if generation.is_cancelled:
                return
            if isinstance(generation.error, Stopping):
                raise ApiError(503, _STOPPING)
            if generation.error:
                raise ApiError(500, f"sampling failed: {first_line(generation.error)}")
            yield generation.texts, is_last

    def streamed(self) -> Response:
        async def events() -> AsyncIterator[str]:
            try:
                async for texts, is_last in self:
                    if lines := await asyncio.to_thread(self._events, texts, is_last):  # decoding takes a while
                        yield lines
            except ApiError as error:
                yield f"data: {json.dumps(error.body)}\n\n"
            yield "data: [DONE]\n\n"

        return StreamingResponse(events(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    def _events(self, texts: Texts, is_last: bool) -> str:
        return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in self._reply.chunks(texts, is_last))


def _page(model: InferenceModel, name: str) -> str:
    objective = model.objective
    steps_set_length = objective.is_autoregressive or objective.writes_one_token_a_step
    return Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).safe_substitute(
        name=html.escape(name.encode(errors="replace").decode()),  # a folder's name need not be UTF-8
        example="The ___ is ___." if objective.can_infill else "The ___",
        where="wherever text should go" if objective.can_infill else "at the end, where this model goes on",
        steps="" if steps_set_length else 64,
        steps_hidden="hidden" * objective.is_autoregressive,
    )


async def _body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            async for part in request.stream():
                if len(body) + len(part) > MAX_BODY_BYTES:
                    raise ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")
                body += part
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {PATIENCE_SECONDS:g} s") from None
    return bytes(body)


def _json(content: Json, status: int = 200) -> Response:
    headers = {408: {"Connection": "close"}, 429: {"Retry-After": "1"}}.get(status)
    # Escaped to ASCII, since an error may quote half of a character.
    return Response(json.dumps(content), status, headers, "application/json")


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    elif not isinstance(error, ApiError):
        error = ApiError(400, str(error))
    return _json(error.body, error.status)
