"""Real workers, and the servers that `scripts/check_cluster` has started."""

import os
import signal
import subprocess
from pathlib import Path

from served import BINARY, CHECKOUT


def sql(url, statement):
    return subprocess.check_output(["psql", url, "-qtAc", statement], text=True).strip()


def servers(action, which):
    command = [CHECKOUT / "scripts/servers", action, os.environ["DEPUTE_SERVERS"], which]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def temporal(*words):
    command = [CHECKOUT / "target/temporal/bin/temporal", *words]
    return subprocess.check_output(command, text=True)


class Worker(subprocess.Popen):
    def __init__(self, *words):
        command = [BINARY, "worker", "team.json", "--temporal", *words]
        super().__init__(command, stderr=subprocess.PIPE, text=True)
        line = self.stderr.readline()
        assert "task queue" in line, line

    def freeze(self):
        self.send_signal(signal.SIGSTOP)
        # Its other threads run on until one of them has taken the signal.
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self):
        self.send_signal(signal.SIGCONT)

    def __exit__(self, *error):
        Path("hold").unlink(missing_ok=True)
        self.kill()
        assert "panicked" not in self.communicate(timeout=30)[1]
