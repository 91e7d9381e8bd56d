//! A team's routes in an axum app of your own.

use axum::Router;
use depute::testing::ScriptedModel;
use depute::{Agent, Budget, MemoryJournal};
use depute_server::Server;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let desk = Agent::builder("desk", ScriptedModel::new(["Hello."])).build()?;
    let (runs, token) = (MemoryJournal::new(), "a-long-random-token");

    let (team, stopper) = Server::new(&desk, &runs)
        .token(token)
        .prepare(|run, _request| run.budget(Budget::new().model_calls(20)))
        .router()?;
    let app = Router::new().nest("/team", team);

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/team/v1", listener.local_addr()?);
    tokio::spawn(async { axum::serve(listener, app).await });

    let remote = depute::Model::new("openai-chat:desk").base_url(url).api_key(token);
    println!("{}", Agent::builder("client", remote).build()?.run("Hi").text().await?);
    stopper.stop().await;
    Ok(())
}
