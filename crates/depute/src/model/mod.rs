//! Models: which one, where, and with what key.

mod client;
mod endpoint;
pub(crate) mod presets;
mod provider;
mod remote;

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use secrecy::{ExposeSecret, SecretString};

pub use provider::{Live, Provider};

use crate::{Failure, Reply, Request};

/// A language model. A string such as `"openai:gpt-4.1-mini"` converts to one.
///
/// The key and the base URL come from the provider's usual variables unless they are set here.
///
/// ```
/// let model = depute::Model::new("openai-chat:qwen3")
///     .base_url("http://127.0.0.1:8080/v1")
///     .api_key_env("DESK_KEY");
/// assert_eq!(model.to_string(), "openai-chat:qwen3");
/// ```
#[derive(Clone)]
#[must_use]
pub struct Model(Arc<Inner>);

struct Inner {
    config: Config,
    label: String,
    /// Made at first use, so that building and checking a team needs no key.
    provider: OnceLock<Arc<dyn Provider>>,
}

#[derive(Clone, Default, PartialEq)]
struct Config {
    provider: Option<String>,
    name: Option<String>,
    custom: Option<Custom>,
    base_url: Option<String>,
    key: Option<Key>,
    headers: Vec<(String, Secret)>,
    timeout: Option<Duration>,
    retries: Option<u32>,
}

#[derive(Clone, PartialEq)]
enum Key {
    Given(Secret),
    Variable(String),
}

#[derive(Clone)]
struct Secret(SecretString);

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.0.expose_secret() == other.0.expose_secret()
    }
}

#[derive(Clone)]
struct Custom(Arc<dyn Provider>);

impl PartialEq for Custom {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Model {
    /// Names a model as `PROVIDER:NAME`. In a stage or an override, `NAME` alone keeps the wider
    /// model's provider, and `PROVIDER:` alone keeps its name.
    pub fn new(name: &str) -> Self {
        let name = name.trim();
        let (provider, name) = match name.split_once(':') {
            None if name == "local" => (name, ""),
            split => split.unwrap_or(("", name)),
        };
        let given = |text: &str| Some(text.trim().to_owned()).filter(|text| !text.is_empty());
        Self::from_config(Config {
            provider: given(provider),
            name: given(name),
            ..Config::default()
        })
    }

    /// The wider model, whichever that is. An agent that is built with it takes the model, stages
    /// and settings of the agent that delegates to it; its own settings go over those.
    pub fn inherit() -> Self {
        Self::from_config(Config::default())
    }

    /// A model of your own.
    pub fn from_provider(provider: impl Provider) -> Self {
        Self::from_config(Config { custom: Some(Custom(Arc::new(provider))), ..Config::default() })
    }

    /// Where the provider's API is.
    pub fn base_url(self, url: impl Into<String>) -> Self {
        self.change(|config| config.base_url = Some(url.into()))
    }

    /// The key.
    pub fn api_key(self, key: impl Into<String>) -> Self {
        self.change(|config| config.key = Some(Key::Given(Secret(key.into().into()))))
    }

    /// The environment variable that holds the key.
    pub fn api_key_env(self, variable: impl Into<String>) -> Self {
        self.change(|config| config.key = Some(Key::Variable(variable.into())))
    }

    /// Adds a header to each request. Its value is treated as a secret.
    pub fn header(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.change(|config| config.headers.push((name.into(), Secret(value.into().into()))))
    }

    /// How long the server may be silent before a request is given up. The default is 10 minutes.
    pub fn timeout(self, silence: Duration) -> Self {
        self.change(|config| config.timeout = Some(silence))
    }

    /// How often a request is sent again after a failure that may pass. The default is 2.
    pub fn retries(self, retries: u32) -> Self {
        self.change(|config| config.retries = Some(retries))
    }

    fn change(self, change: impl FnOnce(&mut Config)) -> Self {
        let mut config = self.0.config.clone();
        change(&mut config);
        Self::from_config(config)
    }

    fn from_config(config: Config) -> Self {
        let label = match (&config.custom, &config.provider, &config.name) {
            (Some(Custom(provider)), ..) => provider.name().into(),
            (_, None, None) => "inherited".into(),
            (_, None, Some(name)) => name.clone(),
            (_, Some(provider), name) => format!("{provider}:{}", name.as_deref().unwrap_or("")),
        };
        Self(Arc::new(Inner { config, label, provider: OnceLock::new() }))
    }

    /// Whether it leaves both the provider and the name to a wider model.
    pub(crate) fn is_inherited(&self) -> bool {
        let Config { provider, name, custom, .. } = &self.0.config;
        provider.is_none() && name.is_none() && custom.is_none()
    }

    /// This model, with `wider` filling the gaps. A key and headers stay with the provider and the
    /// base URL that they were given for.
    pub(crate) fn or(&self, wider: &Self) -> Self {
        let (own, outer) = (&self.0.config, &wider.0.config);
        if own.custom.is_some() || (outer.custom.is_some() && !self.is_inherited()) {
            return self.clone();
        }
        if outer.custom.is_some() {
            return wider.clone();
        }
        let preset =
            |config: &Config| Some(presets::find(config.provider.as_ref()?).ok()?.names[0]);
        let same_provider = own.provider.is_none() || preset(own) == preset(outer);
        let trimmed =
            |url: &'_ Option<String>| url.as_ref().map(|u| u.trim_end_matches('/').to_owned());
        let same_url = own.base_url.is_none() || trimmed(&own.base_url) == trimmed(&outer.base_url);
        let nothing = Config::default();
        let place = if same_provider && same_url { outer } else { &nothing };
        let headers = place.headers.iter().chain(&own.headers).cloned().collect();
        let merged = Config {
            provider: own.provider.clone().or(outer.provider.clone()),
            name: own.name.clone().or(outer.name.clone()),
            custom: None,
            base_url: own.base_url.clone().or(place.base_url.clone()),
            key: own.key.clone().or(place.key.clone()),
            headers,
            timeout: own.timeout.or(outer.timeout),
            retries: own.retries.or(outer.retries),
        };
        // A model that adds nothing is kept, and with it what it has already set up.
        let unchanged = [self, wider].into_iter().find(|model| model.0.config == merged);
        unchanged.cloned().unwrap_or_else(|| Self::from_config(merged))
    }

    /// Finds mistakes in what is set, without reading the environment.
    pub(crate) fn check(&self) -> Result<(), String> {
        endpoint::check(&self.0.config)
    }

    /// Checks that no wider model is needed to say which model this is.
    pub(crate) fn check_complete(&self) -> Result<(), String> {
        match self.0.config.custom {
            Some(_) => Ok(()),
            None => endpoint::identify(&self.0.config).map(drop),
        }
    }

    /// What requests go to. This is where a missing key shows.
    pub(crate) fn provider(&self) -> Result<&dyn Provider, Failure> {
        let Inner { config, label, provider } = &*self.0;
        if let Some(ready) = config.custom.as_ref().map(|custom| &custom.0).or(provider.get()) {
            return Ok(&**ready);
        }
        let endpoint = endpoint::Endpoint::resolve(config, label).map_err(Failure::setup)?;
        Ok(&**provider.get_or_init(|| Arc::new(endpoint)))
    }
}

/// A model is itself a provider, so that one of your own can wrap it.
#[async_trait]
impl Provider for Model {
    fn name(&self) -> &str {
        &self.0.label
    }

    async fn warm_up(&self) -> Result<(), Failure> {
        self.provider()?.warm_up().await
    }

    async fn complete(&self, request: &Request, live: &mut Live) -> Result<Reply, Failure> {
        self.provider()?.complete(request, live).await
    }
}

impl PartialEq for Model {
    fn eq(&self, other: &Self) -> bool {
        self.0.config == other.0.config
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.label)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Model").field(&self.0.label).finish()
    }
}

impl From<&str> for Model {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

impl From<String> for Model {
    fn from(name: String) -> Self {
        Self::new(&name)
    }
}

impl From<&Model> for Model {
    fn from(model: &Model) -> Self {
        model.clone()
    }
}
