"""What a run costs on workers, and how soon it recovers: `workers.py DEPUTE DEPUTE_BENCH`.

It works in the current folder. `benches/run.py cluster` builds both programs and runs it.
"""

import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

DEPUTE, BENCH = sys.argv[1:]
SERVERS = Path(__file__).resolve().parent.parent / "scripts/servers"
stack = ExitStack()


def servers(action: str, *which: str) -> str:
    return subprocess.check_output([SERVERS, action, ".", *which], text=True)


def sql(statement: str) -> str:
    command = ["psql", os.environ["DEPUTE_DB"], "-qtAc", statement]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def start(*words: str) -> tuple["subprocess.Popen[str]", str]:
    pipe = subprocess.PIPE
    process = stack.enter_context(
        subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True)
    )
    stack.callback(process.kill)
    assert process.stdout
    return process, process.stdout.readline().split()[-1]


def team(script: str) -> tuple[Callable[[], "subprocess.Popen[str]"], Callable[[], None]]:
    """The means to start a worker for a model's script, and to start a run."""
    agent = {"model": {"name": f"openai:{script}", "base_url": model}, "max_turns": 100}
    tool = {"parameters": {"type": "object"}, "command": ["echo", "RESULT#"], "idempotent": True}
    file = {"agents": {script: {**agent, "tools": ["tool_0"]}}, "tools": {"tool_0": tool}}
    Path(script).write_text(json.dumps(file))
    url = start(DEPUTE, "serve", script, "--port", "0", "--temporal")[1]

    def post() -> None:
        urllib.request.urlopen(f"{url}/v1/runs", b'{"prompt": "Go"}').close()

    return lambda: start(DEPUTE, "worker", script)[0], post


def until_idle() -> None:
    while sql("SELECT count(*) FROM depute_runs WHERE status <> 'done'") != "0":
        time.sleep(0.1)


def cpu(*roots: int) -> float:
    """Milliseconds that these processes have spent."""
    ticks = 0
    for pid in roots:
        ticks += sum(
            map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13])
        )
    return ticks * 1000 / os.sysconf("SC_CLK_TCK")


def costs(steps: int, runs: int = 300) -> list[float]:
    """A run's milliseconds alone, its CPU at a worker, Postgres and Temporal, and its KiB."""
    hire, post = team(f"{steps}-32-0-32")
    worker, alone = hire(), []
    for _ in range(9):
        post()
        until_idle()
        latest = "SELECT info FROM depute_runs ORDER BY number DESC LIMIT 1"
        info = json.loads(sql(latest))
        alone.append(info["updated_at"] - info["started_at"])

    def crowd() -> None:
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda _: post(), range(runs)))
        until_idle()
        time.sleep(2)

    crowd()
    master = Path("postgres/data/postmaster.pid").read_text().split()[0]
    backends = list(map(int, Path(f"/proc/{master}/task/{master}/children").read_text().split()))
    groups = [[worker.pid], backends, [int(Path("temporal.pid").read_text())]]

    def spent() -> list[float]:
        size = int(sql("SELECT pg_database_size(current_database())")) / 1024
        return [*(cpu(*group) for group in groups), size]

    before = spent()
    crowd()
    each = [(after - was) / runs for was, after in zip(before, spent(), strict=True)]
    worker.kill()
    return [statistics.median(alone), *each]


def recovery(blow: str) -> float:
    """Seconds from a blow, or from a server's return, to the run's next record."""
    hire, post = team(f"20-{len(blow)}-200-32")
    first = hire()
    post()
    time.sleep(1)
    second = hire()
    is_signal = blow in signal.Signals.__members__
    if is_signal:
        first.send_signal(signal.Signals[blow])
    else:
        servers("stop", blow)
        servers("start", blow)
    struck = time.time() * 1000
    until_idle()
    kind = "resumed" if is_signal else ""
    after = f"at > {struck} AND record LIKE '%{kind}%'"
    taken = float(sql(f"SELECT min(at) FROM depute_entries WHERE {after}")) - struck
    first.kill()
    second.terminate()
    second.wait()
    return taken / 1000


with stack:
    stack.callback(servers, "stop")
    os.environ.update(re.findall(r"(\w+)=(.*)", servers("start")))
    model = start(BENCH, "serve")[1]
    short, long = costs(0), costs(20)
    print("| | Time alone, ms | CPU, ms: worker | Postgres | Temporal | Stored, KiB |")
    print("|---|---|---|---|---|---|")
    step = [(more - base) / 20 for base, more in zip(short, long, strict=True)]
    for title, figures in [("A run with one model call", short), ("Each further step", step)]:
        print(f"| {title} | {' | '.join(f'{figure:.2f}' for figure in figures)} |", flush=True)
    for blow in ("SIGKILL", "SIGSTOP", "SIGTERM", "postgres"):
        samples = ", ".join(f"{recovery(blow):.2f}" for _ in range(3))
        print(f"Seconds to recover from `{blow}`: {samples}", flush=True)
