"""An agent with MCP tools, served to an OpenAI client. It needs `pip install mcp openai`."""

import sys

from openai import OpenAI

from depute import Agent, McpServer, MemoryJournal, Server
from depute.testing import ScriptedModel, call

model = ScriptedModel([call("count_stock", product="tent"), "Four are left."])
runs = MemoryJournal()

stock = McpServer("stock", command=[sys.executable, "examples/mcp/stock.py"], approval=["order_*"])
buyer = Agent(model, name="buyer", mcp=[stock])

with Server(buyer, runs, port=0) as server:
    client = OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    reply = client.chat.completions.create(
        model="buyer", messages=[{"role": "user", "content": "How many tents are left?"}]
    )
    print(reply.choices[0].message.content)

for event in runs.follow(runs.runs()[0].run_id):
    print(event["cursor"], event["type"])
