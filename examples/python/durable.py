"""A run that outlives its process: a journal, a stored session, a budget, a replay and a fork."""

import os
import tempfile
from datetime import timedelta

from depute import Agent, Budget, Paused, SqliteJournal, tool
from depute.testing import ScriptedModel, assert_replays, call

folder = tempfile.TemporaryDirectory()
os.chdir(folder.name)


@tool(approval=True)
def refund(order: int) -> str:
    """Refund an order in full."""
    return f"Refunded order {order}."


replies = [call("refund", order=17), "Your money is on its way.", "Sorry, the bank has declined."]
desk = Agent(ScriptedModel(replies), name="desk", tools=[refund])

try:
    desk.run("Order 17 arrived broken.", journal="runs.db", session="ada", budget=Budget(cost=0.50))
except Paused as pause:
    print("Run", pause.run_id, "waits for a person.")

# Days later, in another process.
runs = SqliteJournal("runs.db")
for run in runs.runs(status="paused"):
    asked = [call.id for call in runs.load(run.run_id).waiting if call.reason == "approval"]
    print(desk.resume(run.run_id, journal=runs, approve=asked).result().text)

recording = runs.load(runs.runs(limit=1)[0].run_id)
recording.save("refund.json")
assert_replays(desk, "refund.json")

print(desk.fork(recording, at=2, result="The bank has declined.", journal=runs).result().text)

print(len(runs.session("ada").messages), "messages")
runs.prune(timedelta(days=30))
