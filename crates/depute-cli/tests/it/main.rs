//! The `depute` command, run as a user would run it.
#![allow(clippy::unwrap_used, clippy::panic)]

mod commands;
mod journal;
#[cfg(feature = "local")]
mod local;
#[path = "../../../depute/tests/it/support/server.rs"]
mod server;
mod terminal;

use std::process::Stdio;

use depute::serde_json::{self, Value};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};

/// A folder to run in, which is also the home folder.
struct Place {
    folder: tempfile::TempDir,
    variables: Vec<(&'static str, String)>,
}

#[derive(Debug)]
struct Ran {
    status: i32,
    out: String,
    err: String,
}

impl Place {
    /// Every provider and the model hub lead to a closed port on loopback, unless a test says otherwise.
    fn new(team: &str) -> Self {
        let nowhere = ["OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "HF_ENDPOINT"]
            .map(|name| (name, "http://127.0.0.1:1".into()));
        let place = Self { folder: tempfile::tempdir().unwrap(), variables: nowhere.into() };
        place.write("team.yaml", team);
        place
    }

    fn with(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_depute"));
        command
            .args(arguments)
            .current_dir(&self.folder)
            .env_clear()
            .env("HOME", self.folder.path());
        command
            .env("PATH", std::env::var_os("PATH").unwrap())
            .envs(self.variables.clone())
            .kill_on_drop(true);
        command
    }

    fn start(&self, arguments: &[&str]) -> Child {
        self.command(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    }

    fn has(&self, file: &str) -> bool {
        self.folder.path().join(file).exists()
    }

    async fn feed(&self, arguments: &[&str], input: &str) -> Ran {
        let mut child = self.start(arguments);
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes()).await;
        Ran::of(child).await
    }

    async fn run(&self, arguments: &[&str]) -> Ran {
        self.feed(&[&["run", "team.yaml"], arguments].concat(), "").await
    }
}

impl Ran {
    async fn of(child: Child) -> Self {
        let output = child.wait_with_output().await.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            status: output.status.code().unwrap(),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }

    fn events(&self, kind: &str) -> Vec<Value> {
        let events = self.out.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        events.filter(|event| event["type"] == kind).collect()
    }

    #[track_caller]
    fn assert_failed(&self, status: i32, cause: &str) {
        assert!(self.status == status && self.err.contains(cause), "{self:?}");
    }
}
