//! A small language model that runs inside the process, with no key and no server.
//!
//! It is for trying Depute out and for tests. It can make one round of tool calls or one
//! delegation, and answer from the result. It cannot follow a chain of dependent calls.
//!
//! ```
//! let agent = depute::Agent::builder("helper", depute_local::model()).build()?;
//! # Ok::<(), depute::Error>(())
//! ```

mod chat;
mod engine;
mod grammar;
mod hub;
mod llama;
mod progress;
mod store;
mod vocabulary;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, PoisonError};

use depute::{ErrorKind, Failure, Live, Model, Provider, Reply, Request, async_trait};
use tokio::sync::{Mutex, OnceCell, mpsc};
use tokio::task::spawn_blocking;

use engine::Engine;

/// The model that `local` stands for.
pub const DEFAULT: &str = "HuggingFaceTB/SmolLM2-1.7B-Instruct";

/// The default model. It is downloaded and loaded at first use.
pub fn model() -> Model {
    named("")
}

/// A Llama-architecture model with ChatML turns, by its Hugging Face repository or its folder.
/// An empty name means [`DEFAULT`]. All agents that name one model share one copy of it.
pub fn named(repository_or_path: &str) -> Model {
    static MODELS: LazyLock<std::sync::Mutex<HashMap<String, Model>>> =
        LazyLock::new(Default::default);
    let source = if repository_or_path.is_empty() { DEFAULT } else { repository_or_path };
    let new = || {
        let label = if source == DEFAULT { "local".into() } else { format!("local:{source}") };
        Model::from_provider(Local { label, source: source.into(), engine: OnceCell::new() })
    };
    let mut models = MODELS.lock().unwrap_or_else(PoisonError::into_inner);
    models.entry(source.into()).or_insert_with(new).clone()
}

struct Local {
    label: String,
    source: String,
    /// One request already uses every core, so requests take turns.
    engine: OnceCell<Arc<Mutex<Engine>>>,
}

impl Local {
    async fn engine(&self) -> Result<&Arc<Mutex<Engine>>, Failure> {
        let load = async || {
            let files = store::fetch(&self.source).await?;
            let engine = spawn_blocking(move || Engine::load(&files)).await??;
            Ok(Arc::new(Mutex::new(engine)))
        };
        self.engine.get_or_try_init(load).await.map_err(|error| self.failure(error))
    }

    fn failure(&self, error: anyhow::Error) -> Failure {
        let failure = error.downcast::<Failure>().unwrap_or_else(|error| {
            // candle appends a backtrace to its errors when those are switched on.
            let message = format!("{error:#}");
            Failure::new(ErrorKind::Unavailable, message.lines().next().unwrap_or_default())
        });
        failure.within(format_args!("model `{}`", self.label))
    }
}

#[async_trait]
impl Provider for Local {
    fn name(&self) -> &str {
        &self.label
    }

    async fn warm_up(&self) -> Result<(), Failure> {
        self.engine().await.map(drop)
    }

    async fn complete(&self, request: &Request, live: &mut Live) -> Result<Reply, Failure> {
        let mut engine = self.engine().await?.clone().lock_owned().await;
        // Dropping the receiver is also how the engine learns that the run was cancelled.
        let (sender, mut pieces) = mpsc::unbounded_channel();
        let request = request.clone();
        let work = spawn_blocking(move || chat::reply(&mut engine, &request, &sender));
        while let Some(piece) = pieces.recv().await {
            live.text(&piece);
        }
        work.await.unwrap_or_else(|panic| Err(panic.into())).map_err(|error| self.failure(error))
    }
}
