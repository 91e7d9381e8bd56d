"""A refund that passes a guardrail and waits for a person, on a scripted model."""

from typing import Any

from depute import Agent, Context, Hook, Paused, Refuse, ToolCall, tool
from depute.testing import ScriptedModel, call

model = ScriptedModel([call("refund", cents=50_000), call("refund", cents=9_000), "Refunded $90."])


@tool(approval=True)
def refund(cents: int) -> str:
    """Pay money back to the customer."""
    return f"Refunded {cents} cents."


class Guardrail(Hook):
    def before_tool(self, context: Context[Any], call: ToolCall) -> None:
        if call.name == "refund" and call.input["cents"] > 10_000:
            raise Refuse("refunds over $100 need a manager")


agent = Agent(model, tools=[refund], hooks=[Guardrail()])

try:
    answer = agent.run("Refund my tent.")
except Paused as pause:
    answer = pause.resume(approve=[pause.waiting[0].id]).result().text
print(answer)
