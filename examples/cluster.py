"""Python tools on a worker. It needs DEPUTE_DB and TEMPORAL_ADDRESS, and the temporal feature."""

import os

from depute import Agent, Cluster, Worker
from depute.testing import ScriptedModel, call


def hours() -> str:
    """Tell the opening hours."""
    return "9 to 6"


desk = Agent(ScriptedModel([call("hours"), "From 9 to 6."]), name="desk", tools=[hours])

cluster = Cluster(desk, os.environ["DEPUTE_DB"])
with Worker(cluster):
    print(desk.run("When are you open?", on=cluster))
