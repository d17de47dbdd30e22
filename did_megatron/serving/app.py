"""The routes, and a request's course from its body to its last chunk."""

import asyncio
import contextlib
import html
import json
import string
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from did_megatron.data_pipeline.chat import ChatFormat
from did_megatron.errors import InputError
from did_megatron.generation.inference import InferenceModel, TooLongError
from did_megatron.serving.access import AccessRules
from did_megatron.serving.batcher import Batcher, Generation
from did_megatron.serving.replies import Completion, Insertions, Json, Reply
from did_megatron.serving.requests import ApiError, ChatRequest, CompletionRequest, InsertionsRequest, Service

MAX_BODY_BYTES = 2**20
CLIENT_SECONDS = 20.0  # the time that a client has to send its headers, and again its body
_LARGE_BODY_BYTES = 2**15
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"


def create_app(batcher: Batcher, name: str, access: AccessRules) -> FastAPI:
    service = Service(batcher.model, ChatFormat(batcher.model.tokenizer), name, batcher.places)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "did-megatron"}
    page = _page(batcher.model, "" if access.key else name)  # the page needs no key, and the name does

    # FastAPI's own documentation pages load scripts from elsewhere, so they are off.
    app = FastAPI(openapi_url=None, dependencies=[Depends(access.check_caller)])
    api = APIRouter(prefix="/v1", dependencies=[Depends(access.check_key)])
    for kind in (ApiError, InputError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refusal)

    @app.get("/")
    async def home() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _POLICY})

    @app.get("/health")
    async def health() -> Response:
        return _json(batcher.counts())

    @api.get("/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @api.get("/models/{asked:path}")
    async def one_model(asked: str) -> Response:
        if asked != name:
            raise ApiError(404, f"this server's only model is {name}", "model", "model_not_found")
        return _json(card)

    api.post("/completions")(_sampling_route(batcher, lambda body: Completion(service, CompletionRequest.parse(body))))
    api.post("/chat/completions")(_sampling_route(batcher, lambda body: Completion(service, ChatRequest.parse(body))))
    api.post("/insertions")(_sampling_route(batcher, lambda body: Insertions(service, InsertionsRequest.parse(body))))
    app.include_router(api)
    return app


def _sampling_route(batcher: Batcher, prepare: Callable[[bytes], Reply]) -> Callable[[Request], Awaitable[Response]]:
    # A long text or a chat template can take seconds, so a request waits only behind those of its route and size.
    large = asyncio.Lock()
    small = asyncio.Lock()

    async def respond(request: Request) -> Response:
        body = await _body(request)
        async with large if len(body) > _LARGE_BODY_BYTES else small:
            if await request.is_disconnected():
                raise ClientDisconnect
            reply = await asyncio.to_thread(prepare, body)
        chunks = _submit(batcher, request, reply)
        if not reply.is_streamed:
            return _json((await anext(chunks))[0])
        return StreamingResponse(_events(chunks), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    return respond


def _submit(batcher: Batcher, request: Request, reply: Reply) -> AsyncIterator[list[Json]]:
    """Queues a request's samples, and returns its chunks as they come. The job ends as soon as the client leaves."""
    loop = asyncio.get_running_loop()
    changed = asyncio.Event()
    job = Generation(reply, lambda: loop.call_soon_threadsafe(changed.set))

    async def end_when_client_leaves() -> None:
        while (await request.receive())["type"] != "http.disconnect":  # which also comes after a finished response
            pass
        job.end(ApiError(400, "the client has left"))

    async def chunks() -> AsyncIterator[list[Json]]:
        is_last = False
        while not is_last:
            await changed.wait()
            changed.clear()
            is_last = job.is_done  # read before the texts, which the batcher sets first
            if job.error:
                raise job.error
            yield await asyncio.to_thread(list, reply.chunks(job.texts, is_last))  # decoding takes a while

    batcher.submit(job)
    request.state.task = loop.create_task(end_when_client_leaves())  # the loop keeps only a weak reference
    return chunks()


async def _events(chunks: AsyncIterator[list[Json]]) -> AsyncIterator[str]:
    try:
        async for some in chunks:
            yield "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in some)
    except ApiError as error:
        yield f"data: {json.dumps(error.body)}\n\n"
    yield "data: [DONE]\n\n"


def _page(model: InferenceModel, name: str) -> str:
    objective = model.objective
    return string.Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).safe_substitute(
        name=html.escape(name.encode(errors="replace").decode()),  # a folder's name need not be UTF-8
        first_mode="chat" if model.tokenizer.info.chat_template else "fill",
        example="The ___ is ___." if objective.can_infill else "The ___",
        where="wherever text should go" if objective.can_infill else "at the end, where this model goes on",
        steps="" if objective.writes_in_order or objective.writes_one_token_a_step else 64,
        steps_hidden="hidden" if objective.writes_in_order else "",
    )


async def _body(request: Request) -> bytes:
    body = bytearray()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(CLIENT_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")
            return bytes(body)
    raise ApiError(408, f"the body did not arrive within {CLIENT_SECONDS:g} s")


def _json(content: Json, status: int = 200) -> Response:
    headers = {408: {"Connection": "close"}, 429: {"Retry-After": "1"}}.get(status)
    # Escaped to ASCII, since an error may quote half of a character.
    return Response(json.dumps(content), status, headers, "application/json")


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    elif not isinstance(error, ApiError):
        error = ApiError(400, str(error), code="context_length_exceeded" if isinstance(error, TooLongError) else None)
    return _json(error.body, error.status)
