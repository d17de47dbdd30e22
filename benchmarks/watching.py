"""What reading the layers and uploading to a mirror cost a step: `python benchmarks/watching.py RECIPE key=value ...`.

Give it a new `run.dir`. Steps with and without that work are compared within the one run, so that drift cancels.
With `checkpoint.mirror=s3://...`, the plain HTTP server at $AWS_ENDPOINT_URL is reached through a link of 4 MB/s.
"""

import contextlib
import multiprocessing
import os
import socket
import statistics
import sys
import threading
import time
from collections import defaultdict
from typing import Any
from urllib.parse import urlsplit

import did_megatron
from did_megatron.recipes.loading import load_recipe
from did_megatron.training import loop

BYTES_A_SECOND = 4e6
WARM_UP_STEPS = 20


def slow_link(listener: socket.socket, server: tuple[str, int]) -> None:
    turn = threading.Lock()  # all connections share the one link

    def relay(source: socket.socket, target: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                with turn:
                    time.sleep(len(data) / BYTES_A_SECOND)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    while True:
        ends = listener.accept()[0], socket.create_connection(server)
        for pair in (ends, ends[::-1]):
            threading.Thread(target=relay, args=pair, daemon=True).start()


def main(name: str, *overrides: str) -> None:
    recipe = load_recipe(name, overrides)
    if recipe.checkpoint.mirror:
        server = urlsplit(os.environ["AWS_ENDPOINT_URL"])
        listener = socket.create_server(("127.0.0.1", 0))
        multiprocessing.Process(target=slow_link, args=(listener, (server.hostname, server.port)), daemon=True).start()
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{listener.getsockname()[1]}"
    seconds = defaultdict(list)
    take_step = loop.take_step

    def timed(run: Any, plan: Any) -> Any:
        run.saver.join()  # the save itself is the same with no mirror
        with run.saver.uploader.pruning() if run.saver.uploader else contextlib.nullcontext() as uploading:
            kind = "uploading" if uploading else "plain"
        started = time.perf_counter()
        result = take_step(run, plan)
        if plan.step > WARM_UP_STEPS:
            seconds["reading" if result.layers else kind].append(time.perf_counter() - started)
        return result

    loop.take_step = timed
    did_megatron.fit(name, **dict(override.split("=", 1) for override in overrides))
    plain = statistics.mean(seconds["plain"])
    for kind, times in seconds.items():
        mean = statistics.mean(times)
        error = statistics.stdev(times) / len(times) ** 0.5
        print(f"{kind}: {len(times)} steps of {1000 * mean:.1f} ± {1000 * error:.1f} ms, {mean / plain - 1:+.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
