"""The ways to run an agent, and to read what its model was sent."""

import asyncio

import pytest

GPT = "openai:gpt-test"


def add(a: int, b: int) -> int:
    """Add."""
    return a + b


def said(request):
    return [message.get("content") for message in request["messages"]]


def last(server):
    return said(server.requests[-1])[-1]


async def collect(events):
    return [event async for event in events]


async def awaited(run):
    return await run


WAYS = {
    "run": lambda agent, **o: agent.run("Go.", **o),
    "arun": lambda agent, **o: asyncio.run(agent.arun("Go.", **o)),
    "result": lambda agent, **o: agent.prepare("Go.", **o).result().output,
    "await": lambda agent, **o: asyncio.run(awaited(agent.prepare("Go.", **o))).output,
    "stream": lambda agent, **o: list(agent.stream("Go.", **o))[-1]["text"],
    "astream": lambda agent, **o: asyncio.run(collect(agent.astream("Go.", **o)))[-1]["text"],
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
