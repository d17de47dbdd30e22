"""Times `did serve` against offline batches, and then with clients that leave: `python benchmarks/serving.py MODEL`."""

import argparse
import asyncio
import contextlib
import json
import random
import re
import statistics
import subprocess
import sys
import time
from typing import Any

import did_megatron


async def ask(port: int, body: dict[str, Any] | None) -> Any:
    """Sends plain HTTP, since a heavier client would take its time from the server's cores."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        route = "POST /v1/completions" if body else "GET /health"
        content = json.dumps(body) if body else ""
        writer.write(f"{route} HTTP/1.0\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode())
        reply = (await reader.read()).partition(b"\r\n\r\n")[2]
    return json.loads(reply.removeprefix(b"data: ").partition(b"\n\n")[0])


async def speeds(port: int, model: Any, clients: int, each: int, steps: int, first_seed: int) -> tuple[float, float]:
    """Tokens a second, offline and served."""

    async def client(seeds: range) -> int:
        return sum([(await ask(port, {"seed": seed, "steps": steps}))["usage"]["completion_tokens"] for seed in seeds])

    seeds = range(first_seed, first_seed + clients * each)
    start = time.perf_counter()
    offline = sum(len(one.tokens) for seed in seeds[:each] for one in model.generate(clients, seed=seed, steps=steps))
    middle = time.perf_counter()
    served = sum(await asyncio.gather(*(client(seeds[number::clients]) for number in range(clients))))
    return offline / (middle - start), served / (time.perf_counter() - middle)


async def with_disconnects(port: int, model: Any, clients: int, count: int) -> str:
    """A third of the clients leave at a random time. All others must get the text that their seed gives offline."""
    rng = random.Random(0)
    texts = {}

    async def client(seeds: range) -> None:
        latency = 0.1
        for seed in seeds:
            start = time.perf_counter()
            limit = rng.uniform(0, latency) if rng.random() < 1 / 3 else None
            with contextlib.suppress(TimeoutError):
                reply = await asyncio.wait_for(ask(port, {"seed": seed, "steps": 8, "stream": seed % 2 == 0}), limit)
                texts[seed] = reply["choices"][0]["text"]
                latency = time.perf_counter() - start

    await asyncio.gather(*(client(range(number, count, clients)) for number in range(clients)))
    same = sum(text == model.generate(seed=seed, steps=8)[0].text for seed, text in texts.items())
    return f"of {count:,} requests, {len(texts)} stayed, and {same} got the offline text; then {await ask(port, None)}"


async def measure(port: int, options: argparse.Namespace) -> None:
    model = did_megatron.load(options.model)
    await speeds(port, model, options.clients, 1, 4, 0)  # a warm-up
    shares = []
    for number in range(options.rounds):
        seed = number * options.clients * options.each  # new seeds, or one draw's lengths would bias every round
        offline, served = await speeds(port, model, options.clients, options.each, options.steps, seed)
        shares.append(served / offline)
        print(f"tokens a second: {offline:,.0f} offline, {served:,.0f} served ({shares[-1]:.0%})", flush=True)
    print(f"median: {statistics.median(shares):.0%}")
    print(await with_disconnects(port, model, options.clients, options.requests))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name, default in {"clients": 32, "each": 4, "steps": 64, "rounds": 25, "requests": 1000}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"(default: {default})")
    arguments = parser.parse_args()
    command = [sys.executable, "-m", "did_megatron.launchers.cli", "serve", arguments.model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, contextlib.ExitStack() as stack:
        stack.callback(server.terminate)
        assert server.stdout
        asyncio.run(measure(int(re.findall(r":(\d+)/", server.stdout.readline())[-1]), arguments))
