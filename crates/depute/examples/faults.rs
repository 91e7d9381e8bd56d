//! Depute's adapter for a suite of provider faults: one job as JSON on standard input, one result
//! on standard output. It uses default settings, and adds no check, retry or redaction.

use std::sync::mpsc;
use std::time::Duration;

use depute::serde_json::{self, Value};
use depute::{Agent, Arguments, Error, Event, Model, Tool, json};

#[derive(serde::Deserialize)]
struct Job {
    protocol: String,
    base_url: String,
    api_key: String,
    model: String,
    stream: bool,
    prompt: String,
    tools: Vec<Value>,
    max_turns: u32,
    timeout_s: f64,
}

#[derive(serde::Serialize)]
struct ToolRun {
    name: Value,
    arguments: Arguments,
}

#[derive(serde::Serialize)]
struct Report {
    outcome: &'static str,
    text: Option<String>,
    error: Option<String>,
    tool_runs: Vec<ToolRun>,
    streamed_text: String,
}

fn tool(definition: &Value, runs: &mpsc::Sender<ToolRun>) -> Tool {
    let (fixed, runs) = (definition.clone(), runs.clone());
    let text = |key: &str| definition[key].as_str().unwrap_or_default();
    Tool::new(text("name"), definition["parameters"].clone(), move |arguments, _| {
        let _ = runs.send(ToolRun { name: fixed["name"].clone(), arguments });
        std::future::ready(
            fixed["error"].as_str().map_or(Ok(json!(fixed["result"])), |e| Err(e.to_owned())),
        )
    })
    .description(text("description"))
}

async fn answer(
    job: &Job,
    runs: &mpsc::Sender<ToolRun>,
    streamed: &mut String,
) -> Result<String, Error> {
    let model = Model::new(&format!("{}:{}", job.protocol, job.model))
        .base_url(&job.base_url)
        .api_key(&job.api_key)
        .timeout(Duration::from_secs_f64(job.timeout_s));
    let tools = job.tools.iter().map(|definition| tool(definition, runs));
    let run = Agent::builder("agent", model)
        .tools(tools)
        .max_turns(job.max_turns)
        .build()?
        .run(&job.prompt);
    if !job.stream {
        return run.text().await;
    }
    let (mut events, mut reply_start, mut answer) = (run.stream(), 0, String::new());
    while let Some(event) = events.next().await {
        match event {
            Event::ModelCall { .. } => reply_start = streamed.len(),
            Event::TextDelta { text, .. } => *streamed += &text,
            Event::TextReset { .. } => streamed.truncate(reply_start),
            Event::Done(done) => answer = done.text,
            Event::Failed(error) => return Err(error),
            _ => {}
        }
    }
    Ok(answer)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), serde_json::Error> {
    let job = serde_json::from_reader(std::io::stdin())?;
    let ((runs, ran), mut streamed_text) = (mpsc::channel(), String::new());
    let ended = answer(&job, &runs, &mut streamed_text).await.map_err(|error| error.to_string());
    let outcome = if ended.is_ok() { "final" } else { "error" };
    let (text, error, tool_runs) = (ended.clone().ok(), ended.err(), ran.try_iter().collect());
    serde_json::to_writer(
        std::io::stdout(),
        &Report { outcome, text, error, tool_runs, streamed_text },
    )
}
