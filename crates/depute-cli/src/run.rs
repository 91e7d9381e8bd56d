//! `depute run`.

use std::path::{Path, PathBuf};

use depute::{
    Agent, Content, Error, ErrorKind, Event, Failure, Media, Reason, Waiting, serde_json,
};

use crate::progress::Tree;
use crate::terminal::{harmless, is_control, note, print, report};
use crate::{RunOptions, Status, TeamOptions, signals};

pub(crate) async fn run(
    team: &TeamOptions,
    prompt: String,
    attachments: &[PathBuf],
    json: bool,
    options: RunOptions,
) -> Result<Status, Error> {
    let prepare = async {
        let agent = team.load()?;
        let prompt = if prompt == "-" { read_prompt()? } else { prompt };
        let prompt = attachments
            .iter()
            .try_fold(Content::from(prompt), |all, path| read_media(path).map(|m| all.with(m)))?;
        if prompt.is_blank() {
            return Err(Failure::setup("the prompt is empty").into());
        }
        warm_up(&agent).await?;
        Ok::<_, Error>(options.apply(agent.run(prompt)).cancel_on(signals::any()?))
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
        () = signals::any()? => Err(Failure::new(ErrorKind::Cancelled, "cancelled").into()),
    }
}

fn read_prompt() -> Result<String, Error> {
    let text = std::io::read_to_string(std::io::stdin());
    let text = text.map_err(|error| Failure::setup(format!("cannot read the prompt: {error}")))?;
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into())
}

fn read_media(path: &Path) -> Result<Media, Failure> {
    let bytes = std::fs::read(path).map_err(|error| Failure::setup(error.to_string()));
    bytes
        .and_then(Media::from_bytes)
        .map_err(|failure| failure.within(format_args!("cannot attach {}", path.display())))
}

fn print_json(event: &Event) -> Result<(), Error> {
    let line = serde_json::to_string(event).map_err(|error| crate::io_error(error.into()))?;
    // JSON lets these stand bare, and the reader may pass the line on to a terminal.
    let escape = |c: char| if is_control(c) { format!("\\u{:04x}", c as u32) } else { c.into() };
    print(&if line.contains(is_control) { line.chars().map(escape).collect() } else { line })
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
