//! An agent that plans, calls tools and answers, each with settings of its own.

use depute::testing::ScriptedModel;
use depute::{Agent, Closing, Reply, Settings, json, tool};

/// Multiply two numbers.
#[tool]
fn multiply(a: f64, b: f64) -> f64 {
    a * b
}

#[tokio::main]
async fn main() -> Result<(), depute::Error> {
    let small_model = ScriptedModel::new([
        Reply::from("I need the product.").and_call("multiply", json!({"a": 12, "b": 7})),
        "The product is known.".into(),
    ]);
    let large_model = ScriptedModel::new(["Twelve sevens are 84."]);

    let closing = Closing::Append("Keep to one sentence.".into());
    let agent = Agent::builder("tutor", small_model)
        .tool(multiply)
        .settings(Settings::new().introduction("You are a patient tutor."))
        .final_response(Settings::new().model(large_model).closing(closing))
        .build()?;

    let run = agent.run("What is 12 times 7?").final_response(Settings::new().temperature(0.2));
    println!("{}", run.text().await?);
    Ok(())
}
