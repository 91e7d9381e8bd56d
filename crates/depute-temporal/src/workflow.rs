//! One workflow for each stretch of a run. A run that waits for a person has none.
#![expect(unreachable_pub, reason = "Temporal's macros need these to be public")]

use std::time::Duration;

use temporalio_common::RetryPolicy;
use temporalio_macros::{workflow, workflow_methods};
use temporalio_sdk::{
    ActivityExecutionError, ActivityOptions, SyncWorkflowContext, WorkflowCancellationToken,
    WorkflowContext, WorkflowResult,
};

use crate::worker::Shift;

/// A worker that is silent for so long has lost its runs.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(10);
/// Each attempt may pay again for the model calls that the last had in flight.
pub(crate) const ATTEMPTS: u32 = 10;
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

#[workflow]
#[derive(Default)]
pub struct DeputeRun {
    is_due: bool,
}

#[workflow_methods]
impl DeputeRun {
    #[run]
    pub async fn run(context: &mut WorkflowContext<Self>, run: String) -> WorkflowResult<()> {
        loop {
            context.state_mut(|workflow| workflow.is_due = false);
            let options = options(ATTEMPTS, context.cancellation_token());
            match context.execute_activity(Shift::drive, run.clone(), options).await {
                Ok(is_unfinished) if is_unfinished || context.state(|workflow| workflow.is_due) => {
                }
                Ok(_) => return Ok(()),
                Err(error) => {
                    let is_cancelled = matches!(error, ActivityExecutionError::Cancelled(_));
                    let (given, options) =
                        ((run, is_cancelled), self::options(0, WorkflowCancellationToken::new()));
                    context.execute_activity(Shift::abandon, given, options).await?;
                    return Err(error.into());
                }
            }
        }
    }

    /// The log has news. This may come just as the workflow would end.
    #[signal]
    pub fn wake(&mut self, _: &mut SyncWorkflowContext<Self>) {
        self.is_due = true;
    }
}

/// With 0 attempts there is no limit.
fn options(attempts: u32, cancellation: WorkflowCancellationToken) -> ActivityOptions {
    let retries =
        RetryPolicy::builder().maximum_attempts(attempts).maximum_interval(Duration::from_secs(2));
    ActivityOptions::with_start_to_close_timeout(YEAR)
        .heartbeat_timeout(HEARTBEAT_TIMEOUT)
        .retry_policy(retries.build())
        .cancellation_token(cancellation)
        .build()
}
