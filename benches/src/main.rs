//! Depute's own benchmarks from Rust. `benches/run.py` runs them, and makes the tables.
//!
//! `depute-bench serve` prints the URL of a scripted model, and serves until its input closes.
//! `depute-bench CASE SIZE URL` prints one case's figures as JSON.

mod cases;
mod model;
mod served;

use anyhow::{Result, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

fn main() -> Result<()> {
    // Each run in flight holds a connection.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [serve] if serve == "serve" => runtime.block_on(model::serve()),
        [case, size, url] => {
            println!("{}", runtime.block_on(cases::measure(case, size.parse()?, url))?);
            Ok(())
        }
        _ => bail!("usage: depute-bench serve | CASE SIZE URL"),
    }
}
