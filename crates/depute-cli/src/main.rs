//! The `depute` command.

mod chat;
mod check;

mod keyboard;
mod progress;
mod run;
mod signals;
mod terminal;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use depute::{Agent, Error, ErrorKind, Failure, Mode, TeamFile};

/// Runs teams of LLM agents.
#[derive(Parser)]
#[command(name = "depute", version)]
#[command(
    after_help = "Exit status: 0 done, 1 failed, 2 a mistake in the command or file, 3 paused."
)]
enum Cli {
    #[command(flatten)]
    Team(TeamCommand),
    /// Print the JSON Schema of team files, for editors
    Schema,
}

#[derive(Subcommand)]
enum TeamCommand {
    /// Run a team once: the answer goes to standard output, progress to standard error
    Run {
        #[command(flatten)]
        team: TeamOptions,
        /// What to ask; `-` reads it from standard input
        prompt: String,
        /// Add an image or a PDF to the prompt
        #[arg(long, value_name = "FILE")]
        attach: Vec<PathBuf>,
        /// Print each event as a line of JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        options: RunOptions,
    },
    /// Talk with a team in the terminal
    Chat {
        #[command(flatten)]
        team: TeamOptions,
        #[command(flatten)]
        options: RunOptions,
    },
    /// Validate a team file and draw the team, without calling a model
    Check {
        #[command(flatten)]
        team: TeamOptions,
    },
}

#[derive(Args)]
struct TeamOptions {
    /// The team file
    file: PathBuf,
    /// Run every agent on this model: PROVIDER:NAME, or `local`
    #[arg(long)]
    model: Option<String>,
}

#[derive(Args, Clone, Copy)]
struct RunOptions {
    /// Ask models for whole replies instead of streams
    #[arg(long)]
    no_stream: bool,
    /// Which of the lead's calls run: auto, disable, agent-only or tool-only
    #[arg(long, default_value = "auto")]
    mode: Mode,
}

impl RunOptions {
    fn apply(self, run: depute::Run) -> depute::Run {
        if self.no_stream { run.mode(self.mode).whole_replies() } else { run.mode(self.mode) }
    }
}

/// The exit status.
#[derive(Clone, Copy)]
enum Status {
    Done = 0,
    Failed = 1,
    Mistake = 2,
    Paused = 3,
}

impl Status {
    fn of(error: &Error) -> Self {
        match error.kind() {
            ErrorKind::Setup if error.run_id().is_none() => Self::Mistake,
            _ => Self::Failed,
        }
    }
}

fn main() -> ExitCode {
    let status = start(Cli::parse()).unwrap_or_else(|error| {
        terminal::report(&error);
        Status::of(&error)
    });
    ExitCode::from(status as u8)
}

fn start(cli: Cli) -> Result<Status, Error> {
    let command = match cli {
        Cli::Team(command) => command,
        Cli::Schema => {
            return terminal::print(&format!("{:#}", TeamFile::schema())).map(|()| Status::Done);
        }
    };
    for (name, value) in depute::read_dotenv()? {
        if std::env::var_os(&name).is_none() {
            #[expect(unsafe_code, reason = "no other thread exists yet")]
            unsafe {
                std::env::set_var(name, value)
            };
        }
    }
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(io_error)?;
    let status = runtime.block_on(async {
        match command {
            TeamCommand::Run { team, prompt, attach, json, options } => {
                run::run(&team, prompt, &attach, json, options).await
            }
            TeamCommand::Chat { team, options } => chat::chat(&team.load()?, options).await,
            TeamCommand::Check { team } => check::check(&team.open()?),
        }
    });
    // A model or a tool that was cancelled may still be busy on a thread.
    runtime.shutdown_background();
    status
}

impl TeamOptions {
    fn open(&self) -> Result<TeamFile, Error> {
        let file = TeamFile::open(&self.file)?.default_model("local");
        #[cfg(feature = "local")]
        let file = file.provider("local", depute_local::named);
        Ok(self.model.iter().fold(file, |file, model| file.model(model)))
    }

    fn load(&self) -> Result<Agent, Error> {
        self.open()?.build()
    }
}

fn io_error(error: std::io::Error) -> Error {
    Failure::new(ErrorKind::Unavailable, error.to_string()).into()
}
