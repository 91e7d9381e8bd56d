//! The command in a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use depute::json;
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::Place;
use crate::commands::{desk, through_billing};
use crate::server::{call, say};

struct Terminal {
    keys: File,
    shown: Arc<Mutex<Vec<u8>>>,
    child: tokio::process::Child,
}

impl Terminal {
    fn open(place: &Place, arguments: &[&str]) -> Self {
        let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
        grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
        tcsetwinsize(&master, Winsize { ws_row: 40, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 })
            .unwrap();
        let name = ptsname(&master, Vec::new()).unwrap();
        let side = || File::options().read(true).write(true).open(name.to_str().unwrap()).unwrap();
        let child = place
            .command(arguments)
            .env("TERM", "xterm")
            .stdin(side())
            .stdout(side())
            .stderr(side())
            .spawn()
            .unwrap();
        let (keys, shown) = (File::from(master), Arc::new(Mutex::new(Vec::new())));
        let (mut screen, log) = (keys.try_clone().unwrap(), shown.clone());
        std::thread::spawn(move || {
            let mut piece = [0; 4096];
            while let Ok(length @ 1..) = screen.read(&mut piece) {
                log.lock().unwrap().extend(&piece[..length]);
            }
        });
        Self { keys, shown, child }
    }

    /// All that has been written to the screen, once it holds this text.
    async fn wait_for(&self, text: &str) -> String {
        let shown = || String::from_utf8_lossy(&self.shown.lock().unwrap()).into_owned();
        for _ in 0..3000 {
            if shown().contains(text) {
                return shown();
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        panic!("{text:?} was never shown in {:?}", shown());
    }

    fn press(&mut self, keys: &str) {
        self.keys.write_all(keys.as_bytes()).unwrap();
    }
}

#[tokio::test]
async fn a_person_sees_the_tree_then_tokens_and_no_control_code_from_the_model() {
    let [first, second, ..] = through_billing("look");
    let (_server, place) = desk([
        first,
        second,
        say("Looked \u{1b}]0;owned\u{7}"),
        say("All \u{1b}]0;owned\u{7} done."),
    ])
    .await;
    let shown =
        Terminal::open(&place, &["run", "team.yaml", "Go"]).wait_for("40 tokens in, 12 out").await;
    let plain = console::strip_ansi_codes(&shown);
    assert!(
        plain.contains("│ billing ✓ look:") && plain.contains("desk ✓ agent_billing: Looked"),
        "{plain}"
    );
    assert!(plain.contains("done.") && !shown.contains("\u{1b}]0;"));
}

#[tokio::test]
async fn a_yes_typed_before_the_question_approves_nothing() {
    let [first, _, third, last] = through_billing("");
    let (server, place) =
        desk([first, call("wait", json!({})).and("refund", json!({})), third, last]).await;
    let mut terminal = Terminal::open(&place, &["chat", "team.yaml"]);
    terminal.wait_for("> ").await;
    terminal.press("Go\r");
    terminal.wait_for("refund").await;
    terminal.press("y\r");
    terminal.wait_for("Approve?").await;
    terminal.press("too much\r");
    terminal.wait_for("tokens in").await;
    assert!(!place.has("ledger") && server.sent()[2].texts("tool")[1].ends_with("too much"));

    let signal = format!("kill -TERM {}", terminal.child.id().unwrap());
    std::process::Command::new("sh").args(["-c", &signal]).status().unwrap();
    assert!(tokio::time::timeout(Duration::from_secs(30), terminal.child.wait()).await.is_ok());
}
