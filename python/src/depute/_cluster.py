"""Runs on many machines."""

from __future__ import annotations

import functools

from . import _native
from ._journal import Journal, as_journal, require
from ._member import Member
from ._service import Service


class Cluster:
    """A team's workers, through Temporal and a Postgres journal. Give it to a run as `on`.

    `address` is HOST:PORT. Temporal's usual variables and profile give all else.
    """

    def __init__(
        self,
        agent: Member,
        journal: Journal | str,
        address: str | None = None,
        *,
        task_queue: str | None = None,
    ) -> None:
        require(_native.Cluster, "temporal")
        self._team, self.journal = agent._team(), as_journal(journal)
        natives = (self._team.native, self.journal._native())
        self._native = _native.Cluster.connect(*natives, address, task_queue)


class Worker(Service):
    """One of a cluster's workers, in the background. All its runs share `deps`."""

    def __init__(
        self, cluster: Cluster, *, deps: object = None, max_runs: int | None = None
    ) -> None:
        cluster._team.check_deps(deps)
        cluster._team.native.warm_up()
        super().__init__(functools.partial(cluster._native.work, max_runs), deps, cluster)
