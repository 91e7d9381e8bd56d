//! Runs on workers: `--temporal`, and `depute worker`.

use std::sync::Arc;

use clap::Args;
use depute::{Agent, Error, Run, Workers};

use crate::follow::warm_up;
use crate::journal::JournalOptions;
use crate::mistake;
use crate::options::TeamOptions;

#[derive(Args)]
pub(crate) struct ClusterOptions {
    /// Have workers drive runs, through Temporal [default: TEMPORAL_ADDRESS, else localhost:7233]
    #[arg(long, value_name = "HOST:PORT")]
    temporal: Option<Option<String>>,
    /// Temporal's task queue [default: one for each lead's name and journal]
    #[arg(long, value_name = "NAME")]
    task_queue: Option<String>,
}

impl ClusterOptions {
    /// The workers, if they are asked for. Otherwise it gets this process's models ready.
    pub(crate) async fn prepare(
        &self,
        lead: &Agent,
        journal: &JournalOptions,
    ) -> Result<Option<Arc<dyn Workers>>, Error> {
        match self.temporal {
            #[cfg(feature = "temporal")]
            Some(_) => {
                let cluster = self.connect(lead, journal).await?;
                let queue = crate::terminal::one_line(cluster.queue());
                if std::io::IsTerminal::is_terminal(&std::io::stderr()) {
                    crate::terminal::note(format_args!(
                        "Runs wait for a `depute worker` on the task queue {queue}"
                    ));
                }
                Ok(Some(Arc::new(cluster)))
            }
            #[cfg(not(feature = "temporal"))]
            Some(_) => Err(absent(journal)),
            None if self.task_queue.is_some() => Err(mistake("--task-queue needs --temporal")),
            None => warm_up(lead).await.map(|()| None),
        }
    }

    #[cfg(feature = "temporal")]
    async fn connect(
        &self,
        lead: &Agent,
        journal: &JournalOptions,
    ) -> Result<depute_temporal::Cluster, Error> {
        use depute_temporal::Cluster;
        let fix = "workers need a Postgres journal; give its URL as --db or DEPUTE_DB";
        let journal = journal.postgres().await?.ok_or_else(|| mistake(fix))?;
        let address = self.temporal.as_ref().and_then(Option::as_deref);
        let cluster = Cluster::connect(lead, journal, address).await?;
        Ok(self.task_queue.iter().fold(cluster, Cluster::task_queue))
    }

    /// The options as they must be given again.
    pub(crate) fn words(&self) -> impl Iterator<Item = String> {
        let temporal =
            self.temporal.iter().flat_map(|to| ["--temporal".into()].into_iter().chain(to.clone()));
        temporal
            .chain(self.task_queue.iter().flat_map(|name| ["--task-queue".into(), name.clone()]))
    }
}

/// Ctrl-C cancels a run on workers too, but a terminal that closes leaves it to them.
pub(crate) fn placed(run: Run, workers: Option<Arc<dyn Workers>>) -> Result<Run, Error> {
    let Some(workers) = workers else { return Ok(run) };
    Ok(run.on(&workers).stop_on(crate::signals::termination()?))
}

#[cfg(not(feature = "temporal"))]
fn absent(_: &JournalOptions) -> Error {
    mistake("this build has no workers; install it with `--features temporal`")
}

#[derive(Args)]
pub(crate) struct Work {
    #[command(flatten)]
    team: TeamOptions,
    #[command(flatten)]
    cluster: ClusterOptions,
    #[command(flatten)]
    journal: JournalOptions,
    /// The most runs at once [default: 200]
    #[arg(long, value_name = "COUNT")]
    max_runs: Option<usize>,
}

impl Work {
    #[cfg(feature = "temporal")]
    pub(crate) async fn perform(self) -> Result<(), Error> {
        use depute_temporal::Worker;
        let lead = self.team.open()?.build()?;
        let cluster = self.cluster.connect(&lead, &self.journal).await?;
        warm_up(&lead).await?;
        let signal = crate::signals::any()?;
        crate::terminal::note(format_args!("Taking runs from the task queue {}", cluster.queue()));
        self.max_runs
            .into_iter()
            .fold(Worker::new(&cluster), Worker::max_runs)
            .work_until(signal)
            .await
    }

    #[cfg(not(feature = "temporal"))]
    pub(crate) async fn perform(self) -> Result<(), Error> {
        Err(absent(&self.journal))
    }
}
