//! `depute chat`.

use std::io::IsTerminal;

use console::style;
use depute::{Agent, Error, ErrorKind, Event, Paused, Reason, Run, Session, ToolResult, Waiting};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use crate::progress::Tree;
use crate::run::{describe, warm_up};
use crate::terminal::{note, one_line, print, report};
use crate::{RunOptions, Status, interruption, io_error};

const HELP: &str =
    "Ctrl-C cancels a turn, /clear forgets the conversation, Ctrl-D or /exit leaves.";

pub(crate) async fn chat(agent: &Agent, options: RunOptions) -> Result<Status, Error> {
    warm_up(agent).await?;
    let mut editor = DefaultEditor::new().map_err(readline_error)?;
    let session = Session::new();
    let mut speaker = agent.clone();
    if std::io::stdin().is_terminal() {
        note(style(format!("Talking with {}. {HELP}", one_line(agent.name()))).dim().for_stderr());
    }
    loop {
        let line = match editor.readline("> ") {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(Status::Done),
            Err(error) => return Err(readline_error(error)),
        };
        editor.add_history_entry(&line).map_err(readline_error)?;
        match line.trim() {
            "" => {}
            "/exit" | "/quit" => return Ok(Status::Done),
            "/help" => note(HELP),
            "/clear" => {
                session.clear();
                speaker = agent.clone();
            }
            prompt => {
                let run = options.apply(speaker.run(prompt)).session(&session);
                // After a handoff, the conversation stays with the agent that took it.
                let answered_by = turn(run, &mut editor).await?;
                speaker = answered_by.and_then(|name| agent.teammate(&name)).unwrap_or(speaker);
            }
        }
    }
}

/// Runs one turn to its end, through any pauses, and names the agent that answered.
async fn turn(mut run: Run, editor: &mut DefaultEditor) -> Result<Option<String>, Error> {
    let mut tree = Tree::new(std::io::stdout().is_terminal());
    loop {
        // A signal that came while we were not listening is still queued, and is not for this turn.
        tokio::task::yield_now().await;
        let mut events = run.cancel_on(interruption()?).stream();
        let mut last = None;
        while let Some(event) = events.next().await {
            tree.show(&event);
            last = Some(event);
        }
        tree.clear();
        match last {
            Some(Event::Done(done)) => {
                if !tree.shows_lead() {
                    print(&done.text)?;
                }
                tree.summarise(done.usage);
                return Ok(Some(done.agent));
            }
            Some(Event::Paused(paused)) => match answer_all(&paused, editor) {
                Ok(resumed) => {
                    run = resumed;
                    continue;
                }
                Err(ReadlineError::Interrupted | ReadlineError::Eof) => note("Cancelled."),
                Err(error) => return Err(readline_error(error)),
            },
            Some(Event::Failed(error)) if error.kind() != ErrorKind::Cancelled => report(&error),
            _ => note("Cancelled."),
        }
        return Ok(None);
    }
}

fn answer_all(paused: &Paused, editor: &mut DefaultEditor) -> Result<Run, ReadlineError> {
    paused.waiting.iter().try_fold(paused.resume(), |run, call| answer(run, call, editor))
}

fn answer(run: Run, call: &Waiting, editor: &mut DefaultEditor) -> Result<Run, ReadlineError> {
    note(style(describe(call)).yellow().for_stderr());
    if call.reason == Reason::Caller {
        return Ok(match editor.readline("Result (nothing refuses the call): ")?.trim() {
            "" => run.deny(&call.id, ""),
            text => run.result(&call.id, ToolResult::from(text)),
        });
    }
    let reply = editor.readline("Approve? [y/N, or a reason to deny] ")?;
    Ok(match reply.trim().to_lowercase().as_str() {
        "y" | "yes" => run.approve(&call.id),
        "n" | "no" => run.deny(&call.id, ""),
        _ => run.deny(&call.id, reply),
    })
}

fn readline_error(error: ReadlineError) -> Error {
    io_error(std::io::Error::other(error))
}
