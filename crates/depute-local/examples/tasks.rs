//! Scores the embedded model on small tasks, and fails if it passes fewer than eight in ten.
//!
//! `cargo run --release -p depute-local --example tasks -- TEAM_FILE TASKS_FILE`

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use depute::{Event, TeamFile};

#[derive(serde::Deserialize)]
struct Task {
    agent: String,
    prompt: String,
    /// Exactly the calls that the team must make, in order.
    calls: Vec<String>,
    /// Text that the answer must hold.
    answer: String,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut paths = std::env::args().skip(1);
    let (team, tasks) =
        paths.next().zip(paths.next()).context("usage: tasks TEAM_FILE TASKS_FILE")?;
    let tasks: Vec<Task> = serde_json::from_slice(&std::fs::read(tasks)?)?;
    let team = TeamFile::open(team)?
        .default_model("local")
        .provider("local", depute_local::named)
        .build()?;
    team.warm_up().await?;

    let mut passed = 0;
    for task in &tasks {
        let started = Instant::now();
        let mut events =
            team.teammate(&task.agent).context("no such agent")?.run(&task.prompt).stream();
        let (mut calls, mut answer) = (Vec::new(), None);
        while let Some(event) = events.next().await {
            match event {
                Event::ToolCall(call) => calls.push(call),
                Event::Done(done) => answer = Some(done.text),
                Event::Failed(error) => println!("{error}"),
                _ => {}
            }
        }
        let is_right = calls.iter().map(|call| &call.name).eq(&task.calls)
            && answer
                .as_ref()
                .is_some_and(|text| text.to_lowercase().contains(&task.answer.to_lowercase()));
        passed += usize::from(is_right);
        println!(
            "{} {:4.1} s  {}",
            if is_right { "pass" } else { "FAIL" },
            started.elapsed().as_secs_f64(),
            task.prompt
        );
        calls.iter().for_each(|call| println!("{:13}{} {}", "", call.name, call.arguments));
        println!("{:13}{}", "", answer.unwrap_or_default());
    }
    println!("{passed} of {} tasks passed", tasks.len());
    ensure!(passed * 10 >= tasks.len() * 8, "the score is below eight in ten");
    Ok(())
}
