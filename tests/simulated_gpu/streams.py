"""CUDA's streams and events as vector clocks: two accesses race if neither is known to come before the other."""

import contextlib
import threading
from collections import Counter


class Event:
    def __init__(self, order, **_):
        self.order = order
        self.clock = Counter()

    def wait(self):
        self.order.current.clock |= self.clock

    def elapsed_time(self, end):
        if end.clock - self.order.host:
            raise RuntimeError("both events must be completed before calculating elapsed time")
        return 1.0


class Stream:
    """`clock` says how many launches of each stream will have ended when this one's last launch has."""

    def __init__(self, order):
        self.order = order
        self.clock = Counter()

    def record_event(self, event=None):
        event = event or Event(self.order)
        event.clock = self.clock.copy()
        return event

    def wait_stream(self, other):
        self.clock |= other.clock

    def synchronize(self):
        self.order.wait_for(self, "synchronize")


class Memory:
    """One allocation, which belongs to the stream that was current when it was made."""

    def __init__(self, owner):
        self.owner = owner
        self.accesses = {}  # (stream, first byte, end, is a write): its launch, and its name


class StreamOrder:
    """`races` and `waits` are what it has found. Each wait is the name of a thread and a cause."""

    def __init__(self):
        self.default = Stream(self)
        self.host = Counter()  # what the host has seen end
        self.races = []
        self.waits = []
        self._local = threading.local()
        self._lock = threading.RLock()

    @property
    def current(self):
        return getattr(self._local, "stream", self.default)

    @contextlib.contextmanager
    def using(self, stream):
        before = self.current
        self._local.stream = stream
        try:
            yield
        finally:
            self._local.stream = before

    def wait_for(self, stream, cause):
        with self._lock:
            self.host |= stream.clock
            self.waits.append((threading.current_thread().name, cause))

    def launch(self, name, accesses):
        """Each access is a `Memory`, the span of its bytes, and whether they are written."""
        with self._lock:
            stream = self.current
            stream.clock |= self.host
            stream.clock[stream] += 1
            for memory, first, end, writes in accesses:
                for key, (launch, other_name) in list(memory.accesses.items()):
                    other, other_first, other_end, other_writes = key
                    if launch <= self.host[other]:
                        del memory.accesses[key]
                    elif launch > stream.clock[other] and (writes or other_writes):
                        self.races += [f"{name} races with {other_name}"] * (first < other_end and other_first < end)
                memory.accesses[stream, first, end, writes] = stream.clock[stream], name

    def free(self, memory):
        """The allocator gives the bytes at once to the next tensor of the same stream."""
        with self._lock:
            for (stream, *_), (launch, name) in memory.accesses.items():
                if launch > max(self.host[stream], memory.owner.clock[stream]):
                    self.races.append(f"memory is freed while {name} may still use it")
