"""Mail for the runs on an event loop, which share one mailbox."""

from __future__ import annotations

import asyncio
import contextvars
import itertools
import os
import weakref
from collections.abc import Callable

from . import _native


class PostOffice:
    """Hands each letter to its run."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.mailbox = _native.Mailbox()
        self.numbers = itertools.count()
        self.recipients: dict[int, Callable[[_native.Letter], None]] = {}
        self._bell = self.mailbox.fileno()
        os.set_blocking(self._bell, False)
        # An empty context, so that the first caller's variables do not live as long as the loop.
        contextvars.Context().run(loop.add_reader, self._bell, self._deliver)

    def _deliver(self) -> None:
        try:
            os.read(self._bell, 1)
        except BlockingIOError:
            return
        for job, letter in self.mailbox.take():
            if recipient := self.recipients.get(job):
                recipient(letter)


_offices: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, PostOffice] = (
    weakref.WeakKeyDictionary()
)
os.register_at_fork(after_in_child=_offices.clear)


def office_of(loop: asyncio.AbstractEventLoop) -> PostOffice:
    return _offices.get(loop) or _offices.setdefault(loop, PostOffice(loop))
