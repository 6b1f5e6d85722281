"""Stream order. Work runs at once, but vector clocks record what a real device would have been sure to finish first."""

import threading
from dataclasses import dataclass

from .errors import Fault


class Stream:
    def __init__(self, name):
        self.name = name
        self.clock = {}  # stream: how many of its operations come before this stream's next one


@dataclass
class Event:
    timed: bool
    clock: dict | None = None
    time: int = 0


def join(clock, other):
    for stream, time in other.items():
        if time > clock.get(stream, 0):
            clock[stream] = time


class Timeline:
    def __init__(self):
        self.legacy = Stream("the legacy stream")
        self.per_thread = {}
        self.issued = {}  # the clock of everything so far
        self.finished = {}  # the clock of everything that the host has waited for
        self.queries = 0  # of streams, since the last operation

    def thread_stream(self):
        return self.per_thread.setdefault(threading.current_thread(), Stream("a per-thread stream"))

    def now(self, stream):
        """The stream's clock, with the order that needs no event: host waits, and that among the default streams."""
        join(stream.clock, self.finished)
        if stream is self.legacy:
            for other in self.per_thread.values():
                join(stream.clock, other.clock)
        elif stream in self.per_thread.values():
            join(stream.clock, self.legacy.clock)
        return stream.clock

    def is_finished(self, clock):
        """Whether the host has waited for all of it."""
        return all(time <= self.finished.get(stream, 0) for stream, time in clock.items())

    def wait_on_host(self, clock):
        join(self.finished, clock)

    def submit(self, stream, touched):
        """Records an operation, given the allocations that it touched and whether it wrote each."""
        clock, self.queries = self.now(stream), 0
        time = self.issued[stream] = clock[stream] = clock.get(stream, 0) + 1
        races = []
        for allocation, writing in touched.items():
            earlier = [("write", *allocation.last_write)] if allocation.last_write else []
            if writing:
                earlier += [("read", *read) for read in allocation.last_reads.items()]
                allocation.last_write, allocation.last_reads = (stream, time), {}
            else:
                allocation.last_reads[stream] = time
            races += [
                f"stream race: a {'write' if writing else 'read'} of {allocation} on {stream.name} "
                f"is not ordered after a {kind} on {other.name}"
                for kind, other, when in earlier
                if when > clock.get(other, 0)
            ]
        if races:
            raise Fault(races[0])
