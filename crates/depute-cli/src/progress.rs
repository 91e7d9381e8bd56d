//! The live tree of which agent is doing what, on standard error.
//!
//! What has happened is printed for good, indented by depth. Below it, each agent at work has a
//! line that is redrawn.

use std::collections::{BTreeMap, HashMap};
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use console::{StyledObject, Term, style, truncate_str};
use depute::{AgentPath, CallId, Event, FrameId, RunId, Stage, Usage};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::terminal::{dollars, harmless, note, one_line};

const TICK: Duration = Duration::from_millis(100);

pub(crate) struct Tree {
    /// None where standard error is no terminal.
    screen: Option<MultiProgress>,
    workers: BTreeMap<FrameId, Worker>,
    /// The frame that each open delegation led to.
    children: HashMap<CallId, FrameId>,
    /// The lead's text is printed in full as it comes, line by line.
    shows_lead: bool,
    started: Instant,
}

struct Worker {
    bar: ProgressBar,
    /// The unfinished line of its text.
    line: String,
    has_printed: bool,
}

impl Tree {
    pub(crate) fn new(shows_lead: bool) -> Self {
        let screen = Some(MultiProgress::new())
            .filter(|s| std::io::stderr().is_terminal() && !s.is_hidden());
        Self {
            screen,
            workers: BTreeMap::new(),
            children: HashMap::new(),
            shows_lead,
            started: Instant::now(),
        }
    }

    /// Whether the lead's text has been shown in full.
    pub(crate) fn shows_lead(&self) -> bool {
        self.shows_lead && self.screen.is_some()
    }

    pub(crate) fn show(&mut self, event: &Event) {
        if self.screen.is_none() {
            return;
        }
        match event {
            Event::ModelCall { agent, stage, .. } => self.status(
                agent,
                match stage {
                    Stage::Planning | Stage::PlanningAndToolCalling => "planning",
                    Stage::ToolCalling => "choosing tools",
                    Stage::FinalResponse => "answering",
                    Stage::Turn => "thinking",
                    Stage::Summary => "summarising",
                },
            ),
            Event::TextDelta { agent, text } => self.text(agent, text),
            Event::ReasoningDelta { agent, .. } => self.status(agent, "reasoning"),
            Event::TextReset { agent } => {
                let worker = self.worker(agent);
                worker.line.clear();
                if std::mem::take(&mut worker.has_printed) {
                    self.entry(agent, style("↺").yellow(), "the text above is withdrawn");
                }
                self.status(agent, "trying again");
            }
            Event::ModelReply { agent, .. } => {
                if self.shows_lead && agent.is_lead() && !self.worker(agent).line.is_empty() {
                    self.text(agent, "\n");
                }
                self.worker(agent).line.clear();
                self.status(agent, "");
            }
            Event::Plan { agent, text } => self.entry(agent, style("plans").dim(), text),
            Event::Summary { agent, text } => self.entry(agent, style("summarises").dim(), text),
            Event::ToolStarted(call) => {
                self.status(&call.agent, &format!("{} {}", call.name, call.arguments))
            }
            Event::ToolCall(call) => self.entry(
                &call.agent,
                style("→").cyan(),
                &format!("{} {}", call.name, call.arguments),
            ),
            Event::Delegated { agent, id, .. } => _ = self.children.insert(*id, agent.frame()),
            Event::ToolResult { agent, id, name, content, is_error } => {
                if let Some(child) =
                    self.children.remove(id).and_then(|frame| self.workers.remove(&frame))
                {
                    child.bar.finish_and_clear();
                }
                let mark = if *is_error { style("✗").red() } else { style("✓").green() };
                self.entry(agent, mark, &format!("{name}: {}", one_line(&content.to_string())));
            }
            _ => {}
        }
    }

    /// Clears the live lines, which leaves the screen free for other output.
    pub(crate) fn clear(&mut self) {
        std::mem::take(&mut self.workers)
            .into_values()
            .for_each(|worker| worker.bar.finish_and_clear());
    }

    pub(crate) fn summarise(&self, usage: Usage, run: Option<RunId>) {
        if self.screen.is_some() {
            let (read, written, time) =
                (usage.input_tokens, usage.output_tokens, self.started.elapsed().as_secs_f64());
            let cost = dollars(usage).map_or(String::new(), |cost| format!(", {cost}"));
            let run = run.map_or(String::new(), |run| format!(", run {run}"));
            note(
                style(format!("{read} tokens in, {written} out{cost}, {time:.1} s{run}"))
                    .dim()
                    .for_stderr(),
            );
        }
    }

    fn worker(&mut self, agent: &AgentPath) -> &mut Worker {
        self.workers.entry(agent.frame()).or_insert_with(|| {
            let look = ProgressStyle::with_template("{prefix} {spinner:.cyan} {wide_msg}");
            let bar = self
                .screen
                .as_ref()
                .map_or_else(ProgressBar::hidden, |s| s.add(ProgressBar::new_spinner()));
            bar.set_style(look.unwrap_or_else(|_| ProgressStyle::default_spinner()));
            bar.enable_steady_tick(TICK);
            Worker { bar, line: String::new(), has_printed: false }
        })
    }

    fn status(&mut self, agent: &AgentPath, text: &str) {
        let bar = &self.worker(agent).bar;
        bar.set_prefix(label(agent));
        bar.set_message(one_line(text));
    }

    fn text(&mut self, agent: &AgentPath, text: &str) {
        let prints = self.shows_lead && agent.is_lead();
        let width = Term::stderr().size().1 as usize;
        let room = width.saturating_sub(console::measure_text_width(&label(agent)) + 4).max(10);
        let worker = self.worker(agent);
        // The live lines are cleared by their width, which a tab would throw off.
        worker.line += &harmless(text).replace('\t', "    ");
        while let Some(end) = line_end(&worker.line, room) {
            let line: String = worker.line.drain(..end).collect();
            if prints {
                worker.bar.println(format!("{}\n", line.trim_end()));
                worker.has_printed = true;
            }
        }
        worker.bar.set_message(worker.line.clone());
    }

    fn entry(&self, agent: &AgentPath, mark: StyledObject<&str>, text: &str) {
        let line = format!("{} {} {}", label(agent), mark.for_stderr(), one_line(text));
        let line = truncate_str(&line, Term::stderr().size().1 as usize, "…");
        let _ = self.screen.as_ref().map(|screen| screen.println(line));
    }
}

fn label(agent: &AgentPath) -> String {
    let rails = style("│ ".repeat(agent.depth())).dim().for_stderr();
    format!("{rails}{}", style(one_line(agent.name())).bold().for_stderr())
}

/// Where the first line ends, if it is complete: at its break, or after the last word that fits.
fn line_end(text: &str, room: usize) -> Option<usize> {
    let overflow = text.char_indices().nth(room).map(|(index, _)| index);
    let fitting = &text[..overflow.unwrap_or(text.len())];
    let wrapped = || overflow.map(|end| fitting.rfind(' ').map_or(end, |space| space + 1));
    fitting.find('\n').map(|index| index + 1).or_else(wrapped)
}
