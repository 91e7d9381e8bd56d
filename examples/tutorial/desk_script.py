"""A stand-in for a model, which refunds order 17 whatever it is asked."""

import json
from typing import Union

from depute import ModelRequest, ToolCall
from depute.testing import call

Reply = Union[str, ToolCall]


def script(request: ModelRequest) -> Reply:
    """Reply from the request alone, so that a new process goes on where the last one stopped."""
    tools = {definition["name"] for definition in request.tool_definitions}
    turn = sum(message["role"] == "assistant" for message in request.messages)
    replies: list[Reply]
    if "agent_billing" in tools:
        ticket = {"summary": "Order 17 arrived broken and is refunded.", "refunded_cents": 9000}
        replies = [call("agent_billing", task="Order 17 arrived broken."), json.dumps(ticket)]
    elif "agent_payments" in tools:
        replies = [
            call("find_order", order=17),
            call("agent_payments", task="Refund 9000 cents for order 17."),
            "Order 17 is refunded in full.",
        ]
    else:
        replies = [call("refund", order=17, cents=9000), "The refund is paid."]
    return replies[turn]
