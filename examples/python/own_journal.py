"""A journal on storage of one's own, which here is a dictionary."""

from __future__ import annotations

from typing import Any

from depute import Agent, Change, Conflict, CustomJournal
from depute.testing import ScriptedModel


class Shelf(CustomJournal):
    def __init__(self) -> None:
        self.logs: dict[str, list[str]] = {}
        self.infos: dict[str, dict[str, Any]] = {}
        self.holders: dict[str, int | None] = {}

    def append_entries(self, change: Change) -> None:
        run = change.info["run"]
        change.check(len(self.logs.get(run, [])), self.holders.get(run))
        self.logs.setdefault(run, []).extend(change.entries)
        self.infos[run] = change.info
        self.holders[run] = change.writer if change.info["status"] == "running" else None

    def release_run(self, run_id: str, writer: int) -> None:
        if self.holders.get(run_id) == writer:
            self.holders[run_id], self.infos[run_id]["status"] = None, "interrupted"

    def load_entries(self, run_id: str) -> list[str]:
        return self.logs.get(run_id, [])

    def list_runs(
        self, status: str | None, session: str | None, limit: int | None
    ) -> list[dict[str, Any]]:
        # Depute filters again, so the arguments only save work.
        return list(reversed(self.infos.values()))

    def delete_runs(self, run_ids: list[str]) -> int:
        if any(self.holders.get(run) is not None for run in run_ids):
            raise Conflict("one of the runs is running")
        known = self.logs.keys() & run_ids
        for run in known:
            del self.logs[run], self.infos[run], self.holders[run]
        return len(known)


shelf = Shelf()
print(Agent(ScriptedModel(["Hello."])).run("Hi", journal=shelf), shelf.runs()[0].status)
