//! `depute run`.

use depute::{Agent, Error, ErrorKind, Event, Failure, Reason, Waiting, serde_json};

use crate::progress::Tree;
use crate::terminal::{harmless, note, print, report};
use crate::{RunOptions, Status, TeamOptions, interruption};

pub(crate) async fn run(
    team: &TeamOptions,
    prompt: String,
    json: bool,
    options: RunOptions,
) -> Result<Status, Error> {
    let prepare = async {
        let agent = team.load()?;
        let prompt = if prompt == "-" { read_prompt()? } else { prompt };
        if prompt.trim().is_empty() {
            return Err(Failure::setup("the prompt is empty").into());
        }
        warm_up(&agent).await?;
        Ok::<_, Error>(options.apply(agent.run(prompt)).cancel_on(interruption()?))
    };
    let mut events = match prepare.await {
        Ok(run) => run.stream(),
        Err(error) if json => return print_json(&Event::Failed(error.clone())).and(Err(error)),
        Err(error) => return Err(error),
    };
    let mut tree = (!json).then(|| Tree::new(false));
    while let Some(event) = events.next().await {
        match &mut tree {
            Some(tree) => tree.show(&event),
            None => print_json(&event)?,
        }
        let (status, usage) = match &event {
            Event::Done(done) => (Status::Done, done.usage),
            Event::Paused(paused) => (Status::Paused, paused.usage),
            Event::Failed(error) => (Status::of(error), error.usage()),
            _ => continue,
        };
        if let Some(tree) = &mut tree {
            tree.clear();
            conclude(&event)?;
            tree.summarise(usage);
        }
        return Ok(status);
    }
    Ok(Status::Failed)
}

/// Gets the models ready before the tree is drawn, since a download draws a bar of its own.
pub(crate) async fn warm_up(agent: &Agent) -> Result<(), Error> {
    tokio::select! {
        ready = agent.warm_up() => ready,
        () = interruption()? => Err(Failure::new(ErrorKind::Cancelled, "cancelled").into()),
    }
}

fn read_prompt() -> Result<String, Error> {
    let text = std::io::read_to_string(std::io::stdin());
    let text = text.map_err(|error| Failure::setup(format!("cannot read the prompt: {error}")))?;
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into())
}

fn print_json(event: &Event) -> Result<(), Error> {
    print(&serde_json::to_string(event).map_err(|error| crate::io_error(error.into()))?)
}

fn conclude(last: &Event) -> Result<(), Error> {
    match last {
        Event::Done(done) => print(&done.text)?,
        Event::Failed(error) => report(error),
        Event::Paused(paused) => {
            note("The run has paused. `depute chat` can answer these calls in place.");
            paused.waiting.iter().for_each(|call| note(format_args!("  {}", describe(call))));
        }
        _ => {}
    }
    Ok(())
}

/// A waiting call with all of its arguments, since a person decides by them.
pub(crate) fn describe(call: &Waiting) -> String {
    let need = match call.reason {
        Reason::Caller => "needs a result for",
        Reason::InDoubt => "was interrupted in",
        _ => "needs approval for",
    };
    harmless(&format!("{} {need} {} {}", call.agent, call.name, call.arguments))
}
