"""Three workers are killed and frozen, and both servers crash, while runs keep coming.

DEPUTE_RUNS is the number of runs, and `pytest -s` prints what became of them.
"""

import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from fleet import servers
from served import ANSWER, payments, until, write_team

from depute import PostgresJournal

RUNS = int(os.environ.get("DEPUTE_RUNS", 60))
ROUNDS = max(1, RUNS // 125)
PAY = 'read -r order; sleep 0.3; echo "$order" >> ledger; sleep 0.3; printf Paid.'


def test_no_run_is_lost_and_no_payment_is_made_twice(hire, serve, server, database):
    chance, follow = random.Random(9), server.otherwise
    server.otherwise = lambda request: time.sleep(0.2) or follow(request)
    write_team(tools={"pay": {"parameters": {"type": "object"}, "command": ["sh", "-c", PAY]}})
    workers, served, journal = (
        [hire() for _ in range(3)],
        serve("--temporal"),
        PostgresJournal(database),
    )

    def kill():
        workers.pop(chance.randrange(len(workers))).kill()
        workers.append(hire())

    def freeze():
        (sleeper := workers.pop(chance.randrange(len(workers)))).freeze()
        pool.submit(lambda: (time.sleep(14), sleeper.thaw(), workers.append(sleeper)))

    def crash(which):
        servers("stop", which)
        time.sleep(1)
        servers("start", which)

    blows = [kill, freeze, lambda: crash("postgres"), kill, lambda: crash("temporal")] * ROUNDS
    started = []
    with ThreadPoolExecutor(64) as pool:
        for place, blow in enumerate(blows):
            for amount in range(place, RUNS, len(blows)):
                started.append(
                    (amount, pool.submit(served.post, "/v1/runs", prompt=f"Pay {amount}"))
                )
                time.sleep(0.06)
            time.sleep(chance.uniform(0.2, 1))
            until(lambda: len(workers) > 1)
            blow()
    until(lambda: time.sleep(0.5) or not journal.runs(status="running"), 300)

    paid, endings = Counter(payments()), Counter()
    for amount, run in started:
        recording = journal.load(run.result())
        if recording.answer:
            assert (recording.answer, paid[amount]) == (ANSWER, 1)
        else:
            assert [call.reason for call in recording.waiting] == ["in_doubt"], recording.error
        endings[recording.info.status] += 1
    assert (len(journal.runs()), max(paid.values())) == (RUNS, 1)
    print(f"{len(blows)} blows: {dict(endings)}, {len(server.requests)} model requests")
