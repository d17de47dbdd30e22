"""`did serve`: puts a model behind OpenAI's API, with a page to try it."""

import gc
import ipaddress
import os
import socket
from argparse import ArgumentParser, Namespace
from pathlib import Path

from did_megatron.console import printable, say
from did_megatron.errors import InputError, needing_extra
from did_megatron.launchers.cli.options import add_inference, add_model, model_options

_KEY_VARIABLE = "DID_API_KEY"


def add_arguments(command: ArgumentParser) -> None:
    add_model(command)
    add_inference(command)
    add = command.add_argument
    add("--port", type=int, default=8000, metavar="N", help="0 takes any free one (default: 8000)")
    add("--host", default="127.0.0.1", metavar="ADDRESS", help="(default: 127.0.0.1, so only this machine)")
    add("--api-key", metavar="KEY", help=f"which clients must send (default: ${_KEY_VARIABLE}, which `ps` cannot see)")
    add("--allow-host", action="append", default=[], metavar="NAME", help="with no key, also answer to this name")
    add("--batch-size", type=int, default=64, metavar="N", help="the most samples that run at once (default: 64)")
    add("--queue", type=int, default=256, metavar="N", help="the most that wait; more get a 429 (default: 256)")


def run(arguments: Namespace) -> None:
    key = os.environ.get(_KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise InputError("the API key must be ASCII text that is not empty and has no space at either end")
    if arguments.batch_size < 1 or arguments.queue < 0 or not 0 <= arguments.port < 2**16:
        raise InputError("--batch-size must be at least 1, --queue at least 0, and --port from 0 to 65535")
    with needing_extra("serve", "did serve"):
        from did_megatron.serving.server import DrainingServer
    from did_megatron.checkpoints.weights import is_hub_name
    from did_megatron.evaluation.workers import Worker
    from did_megatron.serving.access import AccessRules, name_in
    from did_megatron.serving.batcher import Batcher
    from did_megatron.threads import without_openmp

    if any(not name_in(host) or "*" in host for host in arguments.allow_host):
        raise InputError("--allow-host takes one whole name, such as did.example.org. With a key, any name works")
    with _listening(arguments.host, arguments.port) as listener:
        name = arguments.model if is_hub_name(arguments.model) else Path(arguments.model).expanduser().resolve().name
        with without_openmp():  # only the batcher's thread may start OpenMP threads
            batcher = Batcher(Worker.open(model_options(arguments)).model, arguments.batch_size, arguments.queue)
        address, port = listener.getsockname()[:2]
        is_loopback = ipaddress.ip_address(address).is_loopback
        server = DrainingServer(batcher, name, AccessRules(key, arguments.host, is_loopback, arguments.allow_host))
        if not key and not is_loopback:
            say(f"warning: anyone who can reach {address} may use this model: set {_KEY_VARIABLE}")
        host = f"[{address}]" if ":" in address else address
        print(printable(f"serving {name} at http://{host}:{port}/, with OpenAI's API under /v1"), flush=True)
        gc.freeze()  # or a body of many small lists sets off collections that scan all of torch and hold the GIL
        server.run([listener])


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}. See --host and --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a reply's body waits 40 ms behind its headers
    return listener
