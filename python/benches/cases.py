"""The cases of benches/run.py from Python: `cases.py CASE SIZE URL` prints figures as JSON."""

from __future__ import annotations

import asyncio
import json
import resource
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from depute import (
    Agent,
    Context,
    Hook,
    Media,
    Model,
    ModelRequest,
    Refuse,
    Session,
    SqliteJournal,
    Tool,
    tool,
)

STEPS = 5
case, _, protocol = sys.argv[1].partition(":")
size, url = int(sys.argv[2]), sys.argv[3]


@dataclass
class Answer:
    text: str


class Guard(Hook):
    async def before_model(self, context: Context[Any], request: ModelRequest) -> None:
        if request.messages[-1]["content"] == "Stop":
            raise Refuse("it was told to stop")


def echo(number: int) -> Tool:
    @tool(name=f"tool_{number}")
    async def say_back(text: str) -> str:
        """Says a text back, with a mark before it."""
        return "RESULT#" + text

    return say_back


def clerk(script: str = f"{STEPS}-32-0-32", tools: int = 10, **options: Any) -> Agent[Any]:
    model = Model(f"{protocol or 'openai-chat'}:{script}", base_url=url, api_key="unused")
    instructions = "Use the tools, then answer."
    return Agent(model, instructions=instructions, tools=map(echo, range(tools)), **options)


async def finish(agent: Agent[Any], prompt: Any = "Go", **options: Any) -> None:
    answer = await agent.arun(prompt, **options)
    assert "tent" in getattr(answer, "text", answer)


async def cpu_for(work: Callable[[], Awaitable[None]], parts: int = 1) -> dict[str, float]:
    """The CPU for one part of one go, over half a second of them after a first."""
    await work()
    start, before, goes = time.monotonic(), time.process_time(), 0
    while time.monotonic() - start < 0.5:
        await work()
        goes += 1
    return {"µs": (time.process_time() - before) * 1e6 / goes / parts}


async def per_turn(agent: Agent[Any], turns: int = STEPS + 1, **options: Any) -> dict[str, float]:
    return await cpu_for(lambda: finish(agent, **options), turns)


async def per_delta(agent: Agent[Any]) -> dict[str, float]:
    async def stream() -> None:
        async for _ in agent.astream("Go"):
            pass

    return await cpu_for(stream, len([event async for event in agent.astream("Go")]) - 1)


async def with_session(agent: Agent[Any]) -> dict[str, float]:
    roles = ("user", "assistant") * (size // 2)
    session = Session([{"role": role, "content": "A tent. " * 25} for role in roles], window=size)
    return await per_turn(agent, 1, session=session)


async def crowd(**options: Any) -> dict[str, float]:
    agent = clerk("1-32-1000-32")
    await finish(agent, **options)
    before, resident = time.process_time(), memory("VmRSS")
    await asyncio.gather(*(finish(agent, **options) for _ in range(size)))
    spent = (time.process_time() - before) * 1e6
    return {"µs": spent / size, "KiB": (memory("VmHWM") - resident) / size}


def memory(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


async def measure(journal: Path) -> dict[str, float]:
    async def with_image(agent: Agent[Any], image: bytes) -> dict[str, float]:
        return await cpu_for(lambda: finish(agent, ["What is this?", Media.from_bytes(image)]))

    cases: dict[str, Callable[[], Awaitable[dict[str, float]]]] = {
        "turn": lambda: per_turn(clerk()),
        "delta": lambda: per_delta(clerk(f"0-0-0-{size}")),
        "staged": lambda: per_turn(clerk(planning={}), STEPS + 2),
        "typed": lambda: per_turn(clerk(output=Answer)),
        "journaled": lambda: per_turn(clerk(), journal=SqliteJournal(journal)),
        "tools": lambda: per_turn(clerk(tools=size)),
        "hooked": lambda: per_turn(
            clerk(f"{size}-32-0-32", hooks=[Guard()], max_turns=size + 1), size + 1
        ),
        "payload": lambda: per_turn(clerk(f"1-{size}-0-32", max_result_bytes=2 * size), 2),
        "image": lambda: with_image(clerk("0-0-0-32"), b"\x89PNG" + b"\7" * size),
        "session": lambda: with_session(clerk("0-0-0-32")),
        "crowd": crowd,
        "journaled-crowd": lambda: crowd(journal=SqliteJournal(journal)),
    }
    return await cases[case]()


# Each run in flight holds a connection.
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
with tempfile.TemporaryDirectory() as folder:
    print(json.dumps(asyncio.run(measure(Path(folder) / "runs.db"))))
