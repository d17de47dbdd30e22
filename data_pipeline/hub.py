"""Reads from the Hugging Face Hub. huggingface_hub retries the requests, and a failure that lasts is an outage."""

import contextlib
from collections.abc import Iterator
from urllib.parse import quote

from fsspec.spec import AbstractBufferedFile
from huggingface_hub import constants, get_session, hf_hub_url, parse_hf_uri
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, http_backoff, httpx

from did_megatron.errors import InputError, OutageError, first_line

TIMEOUT_SECONDS = 60.0


class HubFile(AbstractBufferedFile):
    """A file on the Hub, read by byte ranges. HfFileSystem would make rate-limited API calls in every worker."""

    def _fetch_range(self, start: int, end: int) -> bytes:
        uri = parse_hf_uri(self.path)
        if uri.is_bucket:
            url = f"{constants.ENDPOINT}/buckets/{uri.id}/resolve/{quote(uri.path_in_repo)}"
        else:
            url = hf_hub_url(uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}
        try:  # the pauses add up to three minutes
            response = http_backoff(
                "GET", url, max_retries=8, max_wait_time=60, headers=headers, timeout=TIMEOUT_SECONDS
            )
        except OfflineModeIsEnabled as error:
            raise InputError(str(error)) from None
        except httpx.HTTPError as error:
            raise _outage(url, first_line(error)) from None
        if response.is_client_error:
            advice = "; if it is gated or private, see `hf auth login`" if response.status_code in (401, 403) else ""
            raise InputError(f"the Hub refused {self.path}: {response.status_code} {response.reason_phrase}{advice}")
        if not response.is_success or len(response.content) != end - start:
            raise _outage(url, f"status {response.status_code}, {len(response.content):,} of {end - start:,} bytes")
        return response.content


@contextlib.contextmanager
def every_request_answered() -> Iterator[None]:
    """Raises an OutageError if a request to the Hub inside the block never succeeded.

    `datasets` and `huggingface_hub` can take a failed request for a missing file, and continue without that file.
    """
    failures: dict[tuple[str, str], str] = {}

    def on_request(request: httpx.Request) -> None:
        if str(request.url).startswith(constants.ENDPOINT):
            request.extensions["timeout"] = httpx.Timeout(TIMEOUT_SECONDS).as_dict()
            failures[request.method, str(request.url)] = "no whole answer"

    def on_response(response: httpx.Response) -> None:
        if (key := (response.request.method, str(response.url))) in failures:
            response.read()
            failures[key] = f"{response.status_code} {response.reason_phrase}"
            if not response.is_server_error and response.status_code not in (408, 429):
                del failures[key]

    session = get_session()
    hooks = session.event_hooks
    session.event_hooks = {"request": [*hooks["request"], on_request], "response": [*hooks["response"], on_response]}
    try:
        yield
    finally:
        session.event_hooks = hooks
        for (_, url), problem in failures.items():
            raise _outage(url, problem) from None


def _outage(url: str, problem: str) -> OutageError:
    return OutageError(f"the Hub could not be reached for {url} ({problem}): run the command again later")
