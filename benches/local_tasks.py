#!/usr/bin/env python3
"""Score the embedded model on local_tasks.json, and fail if it passes fewer than eight in ten.

A task names an `agent` of the shop's team and a `prompt`, the exact `calls` that the team must
make, and text that its `answer` must hold.
"""

import json
import subprocess
import sys
import time
from typing import Any
from urllib.request import urlopen

from run import ROOT, serving


def run(url: str, agent: str, prompt: str) -> list[dict[str, Any]]:
    """The events of one run."""
    with urlopen(
        f"{url}/v1/runs", json.dumps({"agent": agent, "prompt": prompt}).encode()
    ) as reply:
        started = json.load(reply)
    with urlopen(f"{url}/v1/runs/{started['run']}/events") as lines:
        return [json.loads(line[5:]) for line in lines if line.startswith(b"data:")]


def passes(url: str, task: dict[str, Any]) -> bool:
    began = time.perf_counter()
    events = run(url, task["agent"], task["prompt"])
    calls = [event for event in events if event["type"] == "tool_call"]
    answer = events[-1].get("text", "")
    called = [call["name"] for call in calls]
    is_right = called == task["calls"] and task["answer"].lower() in answer.lower()
    print(
        f"{'pass' if is_right else 'FAIL'} {time.perf_counter() - began:4.1f} s  {task['prompt']}"
    )
    for call in calls:
        print(f"{'':13}{call['name']} {json.dumps(call['arguments'])}")
    print(f"{'':13}{answer or events[-1]}", flush=True)
    return is_right


def main() -> None:
    tasks = json.loads((ROOT / "benches/local_tasks.json").read_bytes())
    subprocess.run(["cargo", "build", "--release", "-p", "depute-cli"], cwd=ROOT, check=True)
    # One server keeps the model loaded for all tasks.
    with serving(ROOT / "examples/shop/team.yaml") as (url, _):
        passed = sum(passes(url, task) for task in tasks)
    print(f"{passed} of {len(tasks)} tasks passed")
    if passed * 10 < len(tasks) * 8:
        sys.exit("the score is below eight in ten")


main()
