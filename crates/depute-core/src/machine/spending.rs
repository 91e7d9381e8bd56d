//! What a run has spent, and whether its budget allows more.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::{Budget, ErrorKind, Failure, FrameId, Usage};

#[derive(Debug, Default)]
pub(super) struct Spending {
    pub(super) budget: Budget,
    pub(super) by_agent: BTreeMap<Arc<str>, Usage>,
    pub(super) tool_calls: u64,
    model_calls: u64,
    /// With an estimate for each call whose provider gave no count.
    tokens: u64,
    calls_in_flight: u64,
    reserved_tokens: u64,
    /// Frames that wait to see what the calls in flight will cost.
    pub(super) queued: Vec<FrameId>,
}

impl Spending {
    pub(super) fn total(&self) -> Usage {
        let mut total = Usage::default();
        self.by_agent.values().for_each(|usage| total += *usage);
        total
    }

    /// Sets aside what a request of this size is likely to take, and returns that in tokens. It
    /// returns none if the calls in flight must end first.
    pub(super) fn reserve(&mut self, size: u64) -> Result<Option<u64>, Failure> {
        let likely = size.max(self.tokens / self.model_calls.max(1));
        if let Err(failure) = self.check(likely) {
            return if self.calls_in_flight == 0 { Err(failure) } else { Ok(None) };
        }
        self.calls_in_flight += 1;
        self.reserved_tokens = self.reserved_tokens.saturating_add(likely);
        Ok(Some(likely))
    }

    fn check(&self, likely: u64) -> Result<(), Failure> {
        let Budget { model_calls, tokens, cost, .. } = self.budget;
        if let Some(most) = model_calls.filter(|n| self.model_calls + self.calls_in_flight >= *n) {
            return Err(spent(format!("the budget of {most} model call(s) is spent")));
        }
        let (used, coming) = (self.tokens, self.reserved_tokens.saturating_add(likely.max(1)));
        if let Some(most) = tokens.filter(|most| used.saturating_add(coming) > *most) {
            return Err(spent(format!(
                "{used} tokens of a budget of {most} are spent, and the next call needs about {likely}"
            )));
        }
        let Some(most) = cost else { return Ok(()) };
        let Some(paid) = self.total().cost else {
            let message = "the budget limits the cost, and a model call's cost is unknown; \
                give the model a `price` and start a new run";
            return Err(Failure::new(ErrorKind::Budget, message));
        };
        let next = paid / used.max(1) as f64 * coming as f64;
        if paid >= most || paid + next > most {
            return Err(spent(format!(
                "${paid:.4} of a budget of ${most} is spent, and the next call needs about ${next:.4}"
            )));
        }
        Ok(())
    }

    /// Replaces a reservation, of which a loaded log has none, by what the call came to.
    pub(super) fn settle(
        &mut self,
        agent: Arc<str>,
        reserved: Option<u64>,
        usage: Usage,
        tokens: u64,
    ) {
        if let Some(reserved) = reserved {
            self.calls_in_flight -= 1;
            self.reserved_tokens = self.reserved_tokens.saturating_sub(reserved);
        }
        self.model_calls += 1;
        self.tokens = self.tokens.saturating_add(tokens);
        *self.by_agent.entry(agent).or_default() += usage;
    }

    pub(super) fn check_tool_call(&self) -> Result<(), Failure> {
        match self.budget.tool_calls.filter(|most| self.tool_calls >= *most) {
            Some(most) => Err(spent(format!("the budget of {most} tool call(s) is spent"))),
            None => Ok(()),
        }
    }
}

fn spent(what: String) -> Failure {
    Failure::new(ErrorKind::Budget, what + "; resume the run with a larger budget")
}
