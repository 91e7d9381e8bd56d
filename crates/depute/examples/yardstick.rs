//! Depute's entry for a benchmark of agent frameworks, on default settings.
//!
//! `yardstick WORKLOAD BASE_URL MODEL RUNS DELTAS` does run 0, prints `ready`, waits for a line,
//! does the other runs, prints `done` and waits again. Any wrong answer ends it with an error.

use std::error::Error;
use std::sync::Arc;

use depute::{Agent, Event, Model, Tool, tool};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const LINE: &str = "The \"quick\" brown fox jumps over the lazy dog, again and again.\n";
const PIECES: [&str; 8] = [" the", " quick", " brown", " fox", ",\n", " \"über\"", " lazy", " dog"];

macro_rules! records {
    ($($number:literal: $name:ident),*) => {
        fn records() -> Vec<Tool> {
            $(
                /// Look up a record by its key and return up to size bytes of it.
                #[tool]
                async fn $name(key: String, size: usize) -> String {
                    format!("{}:{key}:{}", $number, &LINE.repeat(size / LINE.len() + 1)[..size])
                }
            )*
            vec![$($name()),*]
        }
    };
}
records!(0: tool_0, 1: tool_1, 2: tool_2, 3: tool_3, 4: tool_4, 5: tool_5, 6: tool_6, 7: tool_7, 8: tool_8, 9: tool_9);

struct Bench {
    agent: Agent,
    workload: String,
    deltas: usize,
    /// What every answer ends with.
    ending: String,
}

impl Bench {
    async fn run(self: Arc<Self>, number: usize) -> Result<()> {
        let run = self.agent.run(format!("run {number}"));
        let (mut answer, mut deltas) = (String::new(), 0);
        if self.workload == "stream" {
            let mut events = run.stream();
            while let Some(event) = events.next().await {
                match event {
                    Event::TextDelta { text, .. } => {
                        (answer, deltas) = (answer + &text, deltas + 1)
                    }
                    Event::Failed(error) => return Err(error.into()),
                    _ => {}
                }
            }
        } else {
            (answer, deltas) = (run.text().await?, 1);
        }
        let opening = if self.workload == "team" { "via via done" } else { "done" };
        match answer == format!("{opening} run {number}{}", self.ending) && deltas == self.deltas {
            true => Ok(()),
            false => Err(format!("run {number} answered {answer:.80} in {deltas} pieces").into()),
        }
    }
}

fn team(model: &Model, levels: usize) -> Result<Agent> {
    let builder = Agent::builder(&format!("level_{levels}"), model)
        .instructions("You are a careful assistant. Use the tools, then answer.")
        .description("Looks up records.")
        .max_turns(1000);
    let builder = if levels == 1 {
        builder.tools(records())
    } else {
        builder.delegate(team(model, levels - 1)?)
    };
    Ok(builder.build()?)
}

fn reach(mark: &str) -> std::io::Result<usize> {
    println!("{mark}");
    std::io::stdin().read_line(&mut String::new())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [workload, base_url, model, runs, deltas] = &arguments[..] else {
        return Err("usage: yardstick WORKLOAD BASE_URL MODEL RUNS DELTAS".into());
    };
    let model = Model::new(&format!("openai-chat:{model}")).base_url(base_url).api_key("unused");
    let agent = team(&model, if workload == "team" { 3 } else { 1 })?;
    let deltas: usize = deltas.parse()?;
    let ending = PIECES.iter().cycle().take(deltas.saturating_sub(1)).copied().collect();
    let bench = Arc::new(Bench { agent, workload: workload.clone(), deltas, ending });

    tokio::spawn(bench.clone().run(0)).await??;
    reach("ready")?;
    let runs = (1..=runs.parse()?).map(|number| tokio::spawn(bench.clone().run(number)));
    let runs: Box<dyn Iterator<Item = _>> = match workload.as_str() {
        "crowd" => Box::new(Vec::from_iter(runs).into_iter()),
        _ => Box::new(runs),
    };
    for run in runs {
        run.await??;
    }
    reach("done")?;
    Ok(())
}
