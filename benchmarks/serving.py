"""`did serve` beside one offline batch, and under clients that leave: `python benchmarks/serving.py MODEL`."""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import subprocess
import sys
import time
import urllib.parse
from collections.abc import Iterator
from typing import Any

import did_megatron


@contextlib.contextmanager
def serving(model: str) -> Iterator[int]:
    command = [sys.executable, "-m", "did_megatron.launchers.cli", "serve", model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield urllib.parse.urlsplit(server.stdout.readline().rpartition(" at ")[2].split(",")[0]).port or 0
        finally:
            server.terminate()


async def ask(port: int, body: dict[str, Any] | None) -> Any:
    """Plain HTTP, since a heavier client would take its time from the server's cores."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        content, route = (json.dumps(body), "POST /v1/completions") if body else ("", "GET /health")
        writer.write(f"{route} HTTP/1.0\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode())
        reply = (await reader.read()).partition(b"\r\n\r\n")[2]
    return json.loads(reply.removeprefix(b"data: ").partition(b"\n\n")[0])


async def served_speed(port: int, clients: int, each: int, steps: int, first: int = 0) -> float:
    async def client(number: int) -> int:
        replies = [await ask(port, {"seed": first + number * each + turn, "steps": steps}) for turn in range(each)]
        return sum(reply["usage"]["completion_tokens"] for reply in replies)

    start = time.perf_counter()
    return sum(await asyncio.gather(*map(client, range(clients)))) / (time.perf_counter() - start)


def offline_speed(model: Any, clients: int, each: int, steps: int, first: int = 0) -> float:
    start = time.perf_counter()
    samples = [one for seed in range(first, first + each) for one in model.generate(clients, seed=seed, steps=steps)]
    return sum(len(one.tokens) for one in samples) / (time.perf_counter() - start)


async def with_disconnects(port: int, model: Any, clients: int, count: int) -> str:
    """A third of the clients leave at a random time. All others must get the text that their seed gives offline."""
    rng, places, seconds = random.Random(0), asyncio.Semaphore(clients), [0.1]

    async def request(seed: int) -> str | None:
        async with places:
            start, patience = time.perf_counter(), rng.uniform(0, seconds[-1]) if rng.random() < 1 / 3 else 600
            try:
                reply = await asyncio.wait_for(ask(port, {"seed": seed, "steps": 8, "stream": seed % 2 == 0}), patience)
            except TimeoutError:
                if patience == 600:
                    raise
                return None
            seconds.append(time.perf_counter() - start)
            return reply["choices"][0]["text"]

    texts = {
        seed: text for seed, text in enumerate(await asyncio.gather(*map(request, range(count)))) if text is not None
    }
    same = sum(text == model.generate(seed=seed, steps=8)[0].text for seed, text in texts.items())
    left = await ask(port, None)
    return f"of {count:,} requests, {len(texts)} stayed and were answered, {same} of them as offline; then {left}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name, default in {"clients": 32, "each": 4, "steps": 64, "rounds": 25, "requests": 1000}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"(default: {default})")
    arguments = parser.parse_args()
    model, load = did_megatron.load(arguments.model), (arguments.clients, arguments.each, arguments.steps)
    with serving(arguments.model) as port:
        offline_speed(model, arguments.clients, 1, 4)
        asyncio.run(served_speed(port, arguments.clients, 1, 4))
        shares = []
        for number in range(arguments.rounds):
            first = number * arguments.clients * arguments.each  # new seeds, or one draw's lengths bias every round
            offline, served = offline_speed(model, *load, first), asyncio.run(served_speed(port, *load, first))
            shares.append(served / offline)
            print(f"tokens a second: {offline:,.0f} offline, {served:,.0f} served ({shares[-1]:.0%})", flush=True)
        print(f"median: {statistics.median(shares):.0%}")
        print(asyncio.run(with_disconnects(port, model, arguments.clients, arguments.requests)))


if __name__ == "__main__":
    main()
