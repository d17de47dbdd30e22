"""Requests to the Hugging Face Hub that wait out its outages and rate limits."""

import contextlib
import email.utils
import functools
import sys
import time
from collections.abc import Callable, Iterator
from urllib.parse import quote

from fsspec.spec import AbstractBufferedFile
from huggingface_hub import constants, get_session, hf_hub_url, parse_hf_uri
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, httpx, parse_ratelimit_headers
from tqdm import tqdm

from did_megatron.errors import InputError, OutageError, first_line

# For one request: if it fails, if the Hub asks for a pause (it counts in windows of five minutes), and with no network.
_PATIENCE_SECONDS, _ASKED_SECONDS, _OFFLINE_SECONDS = 200, 600, 10
SILENCE_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 60


class HubFile(AbstractBufferedFile):
    """A Hub file, read by byte ranges from its commit's URL. The Hub's own file system would list its folder."""

    def __init__(self, location: str, size: int, while_waiting: Callable[[], None]) -> None:
        super().__init__(None, location, size=size)
        uri, self._while_waiting = parse_hf_uri(location), while_waiting
        if uri.is_bucket:
            self._url = f"{constants.ENDPOINT}/buckets/{uri.id}/resolve/{quote(uri.path_in_repo)}"
        else:
            self._url = hf_hub_url(uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision)

    def _fetch_range(self, start: int, end: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}

        def get() -> httpx.Response:
            response = get_session().get(self._url, headers=headers, timeout=SILENCE_SECONDS)
            if response.is_success and len(response.content) != end - start:
                raise httpx.ReadError(f"it sent {len(response.content):,} bytes for {end - start:,}")
            return response

        try:
            response = _persist(get, self._url, self._while_waiting)
        except OfflineModeIsEnabled as error:
            raise InputError(str(error)) from None
        if not response.is_success:
            advice = "; if it is gated or private, see `hf auth login`" * (response.status_code in (401, 403))
            raise InputError(f"the Hub refused {self.path}: {_status(response)}{advice}")
        return response.content


@contextlib.contextmanager
def patiently() -> Iterator[None]:
    """Retries each Hub request that `datasets` or `huggingface_hub` makes inside, or ends in an OutageError.

    Retrying a whole call would not do, as they take a failed request for a missing file and go on without it.
    """
    session, outages, answers = get_session(), list[OutageError](), list[httpx.Response]()
    plain_send = session.send

    def send(request: httpx.Request, **options: object) -> httpx.Response:
        attempt = functools.partial(plain_send, request, **options)  # type: ignore[arg-type]
        if not str(request.url).startswith(constants.ENDPOINT):  # such as a counter of downloads
            return attempt()
        request.extensions = {**request.extensions, "timeout": httpx.Timeout(SILENCE_SECONDS).as_dict()}
        if not outages:
            try:
                answers[:] = [_persist(lambda: attempt(stream=False), str(request.url), lambda: None, not answers)]
                return answers[0]
            except OutageError as outage:
                outages.append(outage)
        raise outages[0]

    vars(session)["send"] = send
    try:
        yield
    finally:
        del session.send
        if outages:
            raise outages[0] from None


def _persist(
    attempt: Callable[[], httpx.Response], url: str, while_waiting: Callable[[], None], is_first: bool = False
) -> httpx.Response:
    start, backoff = time.monotonic(), 1
    while True:
        try:
            response = attempt()
            if not (response.is_server_error or response.status_code in (408, 429)):
                return response
            problem, pause = _status(response), max(backoff, _asked_pause(response))
            patience = _ASKED_SECONDS if response.status_code == 429 or pause > backoff else _PATIENCE_SECONDS
        except httpx.RequestError as error:
            problem, pause = first_line(error).rstrip("."), backoff
            patience = _OFFLINE_SECONDS if is_first and isinstance(error, httpx.ConnectError) else _PATIENCE_SECONDS
        if (waited := time.monotonic() - start) + pause > patience:
            asked = f", and it asks to wait {pause:,} s" * (pause > backoff)
            raise OutageError(
                f"the Hub could not be reached for {url}: {problem}{asked}. "
                f"Gave up after {waited:.0f} s: run the command again later"
            )
        # In one write, since several workers may wait at once.
        tqdm.write(f"warning: the Hub did not give {url}: {problem}; trying again in {pause} s\n", sys.stderr, end="")
        for _ in range(pause):
            while_waiting()
            time.sleep(1)
        backoff = min(2 * backoff, _LONGEST_PAUSE_SECONDS)


def _asked_pause(response: httpx.Response) -> int:
    """The seconds that a response asks us to wait, by Retry-After (seconds or a date) or the Hub's own header."""
    if (after := response.headers.get("Retry-After", "")).isdecimal():
        return int(after)
    if date := email.utils.parsedate_tz(after):
        return email.utils.mktime_tz(date) - int(time.time())
    limit = parse_ratelimit_headers(response.headers)
    return limit.reset_in_seconds if limit and not limit.remaining else 0


def _status(response: httpx.Response) -> str:
    return f"{response.status_code} {httpx.codes.get_reason_phrase(response.status_code)}".rstrip()
