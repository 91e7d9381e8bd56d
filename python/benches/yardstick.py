"""Depute's Python entry in the benchmark: `yardstick.py WORKLOAD BASE_URL MODEL RUNS DELTAS`."""

from __future__ import annotations

import asyncio
import itertools
import sys

from depute import Agent, Model, Tool, tool

INSTRUCTIONS = "You are a careful assistant. Use the tools, then answer."
LINE = 'The "quick" brown fox jumps over the lazy dog, again and again.\n'
PIECES = (" the", " quick", " brown", " fox", ",\n", ' "über"', " lazy", " dog")

workload, base_url, model_name, runs, deltas = sys.argv[1:]


def lookup(number: int) -> Tool:
    @tool(name=f"tool_{number}")
    async def look_up(key: str, size: int) -> str:
        """Look up a record by its key and return up to size bytes of it."""
        return f"{number}:{key}:{(LINE * (size // len(LINE) + 1))[:size]}"

    return look_up


def make_agent() -> Agent[str]:
    model = Model(f"openai-chat:{model_name}", base_url=base_url, api_key="unused")
    tools = map(lookup, range(10))
    agent = Agent(
        model,
        name="worker",
        description="Works.",
        instructions=INSTRUCTIONS,
        tools=tools,
        max_turns=1000,
    )
    for name in ("middle", "lead") if workload == "team" else ():
        agent = Agent(
            model,
            name=name,
            description="Works.",
            instructions=INSTRUCTIONS,
            delegates=[agent],
            max_turns=1000,
        )
    return agent


async def run(agent: Agent[str], number: int) -> None:
    prompt = f"run {number}"
    if workload == "stream":
        got = [
            event["text"] async for event in agent.astream(prompt) if event["type"] == "text_delta"
        ]
        expected = [f"done {prompt}", *itertools.islice(itertools.cycle(PIECES), int(deltas) - 1)]
    else:
        got = [await agent.arun(prompt)]
        expected = [f"via via done {prompt}" if workload == "team" else f"done {prompt}"]
    if got != expected:
        sys.exit(f"wrong answer to {prompt}: {got}")


def report(word: str) -> None:
    print(word, flush=True)
    sys.stdin.readline()


async def main() -> None:
    agent = make_agent()
    await run(agent, 0)
    report("ready")
    pending = (run(agent, number) for number in range(1, int(runs) + 1))
    if workload == "crowd":
        await asyncio.gather(*pending)
    else:
        for one in pending:
            await one
    report("done")


asyncio.run(main())
