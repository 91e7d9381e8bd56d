//! Writing to people. Text from models, tools and files never reaches a terminal as control codes.

use std::io::{IsTerminal, Write};

use console::style;
use depute::Error;

use crate::io_error;

/// Whether a terminal would act on a character, or reorder the text around it.
pub(crate) fn is_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Text that a terminal shows and does not act on.
pub(crate) fn harmless(text: &str) -> String {
    let shown = |c: char| match c {
        '\n' | '\t' => c,
        _ if is_control(c) => '\u{fffd}',
        _ => c,
    };
    text.chars().filter(|c| *c != '\r').map(shown).collect()
}

/// The start of a text, on one harmless line.
pub(crate) fn one_line(text: &str) -> String {
    let start: String = text.trim_start().chars().take(400).collect();
    harmless(&start.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// Writes a line to standard output. A pipe gets it unchanged.
pub(crate) fn print(text: &str) -> Result<(), Error> {
    let mut out = std::io::stdout().lock();
    let ending = if text.ends_with('\n') { "" } else { "\n" };
    let written = match out.is_terminal() {
        true => write!(out, "{}{ending}", harmless(text)),
        false => write!(out, "{text}{ending}"),
    };
    written.and_then(|()| out.flush()).map_err(io_error)
}

/// Writes a line to standard error. If that is closed, there is nobody to tell.
pub(crate) fn note(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

pub(crate) fn report(error: &Error) {
    note(format_args!(
        "{} {}",
        style("error:").red().bold().for_stderr(),
        harmless(&error.to_string())
    ));
    if !error.partial_text().trim().is_empty() {
        note(format_args!("The model had said: {}", harmless(error.partial_text())));
    }
}
