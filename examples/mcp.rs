//! An agent with the tools of an MCP server. The server needs `pip install mcp`.

use depute::testing::ScriptedModel;
use depute::{Agent, Command, McpServer, Reply, json};

#[tokio::main]
async fn main() -> Result<(), depute::Error> {
    let count = Reply::call("count_stock", json!({"product": "tent"}));
    let model = ScriptedModel::new([count, "Four are left.".into()]);

    let program = Command::new("python3").args(["examples/mcp/stock.py"]);
    let stock = McpServer::command("stock", program).approval(["order_*"]);
    let buyer = Agent::builder("buyer", model).tools(stock.tools().await?).build()?;

    println!("{}", buyer.run("How many tents are left?").text().await?);
    Ok(())
}
