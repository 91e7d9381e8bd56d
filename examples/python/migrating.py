"""Programs written for usf-agents and exagent, at the points where they stop early."""

import asyncio

from depute import Agent, LimitReached, ManagerAgent
from depute.testing import ScriptedModel, call


def stock(product: str) -> int:
    """Say how many of a product are left."""
    return 4


async def main() -> None:
    model = ScriptedModel([call("agent_stock", product="tent"), "Ready.", "Four are left."])
    manager = ManagerAgent({"model": model})
    manager.add_function_tool(stock)

    outcome = await manager.run("How many tents are left?", {"mode": "disable"})
    if outcome["status"] == "tool_calls":
        outcome = await outcome.resume({outcome["tool_calls"][0]["id"]: 4})
    print(outcome["content"])


asyncio.run(main())

agent = Agent(ScriptedModel([call("stock", product="tent"), "Four are left."]), tools=[stock])
try:
    answer = agent.run("How many tents are left?", max_iterations=1)
except LimitReached as stop:
    answer = stop.resume().result().text
print(answer)
