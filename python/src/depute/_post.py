"""The runs on an event loop, which share one mailbox and one engine."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import itertools
import os
import select
import threading
import weakref
from collections.abc import Callable

from . import _native

STAND_IN_MILLISECONDS = 5


class PostOffice:
    """Gives the engine its turns, and hands each letter to its run."""

    loop: weakref.ref[asyncio.AbstractEventLoop]

    def __init__(self) -> None:
        self.mailbox = _native.Mailbox(True)
        self.numbers = itertools.count()
        self.recipients: dict[int, Callable[[_native.Letter], None]] = {}
        self._is_delivering = False
        os.set_blocking(self.mailbox.fileno(), False)

    def attach(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = weakref.ref(loop)
        # An empty context, so that the first caller's variables do not live as long as the loop.
        contextvars.Context().run(loop.add_reader, self.mailbox.fileno(), self._hear_bell)
        if (engine := self.mailbox.attach()) is not None:
            contextvars.Context().run(lambda: loop.add_reader(engine, self.turn))

    def is_free(self) -> bool:
        loop = self.loop()
        return not self.recipients and (loop is None or loop.is_closed())

    def turn(
        self, question: _native.Question | None = None, answer: _native.Answer | None = None
    ) -> None:
        """Give an answer, if any, and deliver all that follows from it or has arrived."""
        if self._is_delivering:
            # Letters must not overtake those in hand.
            return (
                self.mailbox.ring()
                if question is None or answer is None
                else question.answer(answer)
            )
        letters, wait = self.mailbox.turn(question, answer)
        if wait is not None and (loop := self.loop()):
            loop.call_later(wait, self.turn, context=contextvars.Context())
        self._is_delivering = True
        try:
            for job, letter in letters:
                if recipient := self.recipients.get(job):
                    recipient(letter)
        finally:
            self._is_delivering = False

    def stand_in_until(self, bell: int) -> None:
        """Keep the runs of a blocked loop going, since what blocks it may be waiting for them."""
        waiter = select.poll()
        waiter.register(bell, select.POLLIN)
        while not waiter.poll(STAND_IN_MILLISECONDS):
            self.mailbox.stand_in()

    def _hear_bell(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.mailbox.fileno(), 4096)
        self.turn()


_offices: list[PostOffice] = []
_by_loop: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, PostOffice] = (
    weakref.WeakKeyDictionary()
)
_opening = threading.Lock()


def office_of(loop: asyncio.AbstractEventLoop) -> PostOffice:
    """A new loop takes over the office of a closed one, and so its connections."""
    if office := _by_loop.get(loop):
        return office
    with _opening:
        office = next(filter(PostOffice.is_free, _offices), None) or PostOffice()
        office.attach(loop)
        _offices[:] = {*_offices, office}
    return _by_loop.setdefault(loop, office)


def blocked_office() -> PostOffice | None:
    """That of the loop on this thread, if it has runs."""
    loop = asyncio._get_running_loop()
    office = _by_loop.get(loop) if loop else None
    return office if office and office.recipients else None


def _forget() -> None:
    global _opening
    _opening = threading.Lock()
    _offices.clear()
    _by_loop.clear()


os.register_at_fork(after_in_child=_forget)
