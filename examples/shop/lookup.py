"""The shop's tools: arguments come as JSON on standard input, and what is printed is the result."""

import json
import sys
from pathlib import Path

table = sys.argv[1]
rows = json.loads(Path("shop.json").read_text(encoding="utf-8"))[table]
arguments = json.load(sys.stdin)

if table == "orders":
    found = [row for row in rows if row["number"] == arguments["number"]]
else:
    found = [row for row in rows if row["name"] in arguments["name"].lower()]

if not found:
    sys.exit(f"The shop has no such entry in its {table}.")
for row in found:
    print(json.dumps(row))
