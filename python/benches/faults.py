"""Runs one job of the provider fault suite, from stdin, on default settings."""

from __future__ import annotations

import json
import sys
from typing import Any

from depute import Agent, DeputeError, Model, Tool

job = json.load(sys.stdin)
tool_runs: list[object] = []


def make_tool(spec: dict[str, Any]) -> Tool:
    def handler(**arguments: object) -> object:
        tool_runs.append({"name": spec["name"], "arguments": arguments})
        if "error" in spec:
            raise RuntimeError(spec["error"])
        return spec["result"]

    return Tool(spec["name"], spec["description"], spec["parameters"], handler)


outcome, text, error = "final", "", None
replies = [""]
try:
    name = f"{job['protocol']}:{job['model']}"
    model = Model(name, base_url=job["base_url"], api_key=job["api_key"], timeout=job["timeout_s"])
    agent = Agent(model, tools=map(make_tool, job["tools"]), max_turns=job["max_turns"])
    for event in agent.stream(job["prompt"], nested=True) if job["stream"] else ():
        if event["type"] == "text_delta":
            replies[-1] += event["text"]
        elif event["type"] == "text_reset":
            replies[-1] = ""
        elif event["type"] == "model_reply":
            replies.append("")
        elif event["type"] == "done":
            text = event["text"]
    if not job["stream"]:
        text = agent.run(job["prompt"])
except DeputeError as failure:
    outcome, error = "error", str(failure)
result = {"outcome": outcome, "text": text, "error": error, "tool_runs": tool_runs}
print(json.dumps({**result, "streamed_text": "".join(replies)}))
