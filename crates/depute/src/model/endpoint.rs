//! From a model's settings and the environment to a URL and headers.

use std::sync::Arc;
use std::time::Duration;

use depute_core::wire::Target;
use reqwest::Url;
use reqwest::header::{
    AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, USER_AGENT,
};
use secrecy::{ExposeSecret, SecretString};

use super::presets::{self, Preset};
use super::{Config, Key};

const SILENCE: Duration = Duration::from_secs(600);
const RETRIES: u32 = 2;
/// Anything shorter is a placeholder, and hiding it would garble ordinary words.
const SHORTEST_SECRET: usize = 6;

/// A model behind an HTTP API.
pub(super) struct Endpoint {
    pub(super) label: String,
    pub(super) url: Url,
    pub(super) headers: HeaderMap,
    pub(super) target: Arc<Target>,
    pub(super) silence: Duration,
    pub(super) retries: u32,
    secrets: Vec<SecretString>,
}

pub(super) fn check(config: &Config) -> Result<(), String> {
    config.provider.as_deref().map(presets::find).transpose()?;
    config.base_url.as_deref().map(|url| parse_url(url, "`base_url`")).transpose()?;
    if let Some(Key::Variable(name)) = &config.key
        && (name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'))
    {
        // It may well be the key itself, so it is not repeated.
        return Err("`api_key_env` must be the name of an environment variable, not a key".into());
    }
    if config.timeout == Some(Duration::ZERO) {
        return Err("`timeout` must be above 0".into());
    }
    config
        .headers
        .iter()
        .try_for_each(|(name, value)| header(name, value.0.expose_secret()).map(drop))
}

/// The provider and the name that a model's settings amount to.
pub(super) fn identify(config: &Config) -> Result<(&'static Preset, &str), String> {
    let provider = config.provider.as_deref();
    match (provider.or(config.base_url.as_ref().map(|_| "openai-chat")), &config.name) {
        (Some(provider), Some(name)) => Ok((presets::find(provider)?, name)),
        (None, Some(name)) => Err(format!(
            "model `{name}` names no provider; write PROVIDER:NAME, such as `openai:{name}`, or set `base_url`"
        )),
        (Some(provider), None) => {
            Err(format!("model `{provider}:` has no name; write `{provider}:NAME`"))
        }
        (None, None) => Err("it has no model, and no delegator to inherit one from".into()),
    }
}

impl Endpoint {
    pub(super) fn resolve(config: &Config, label: &str) -> Result<Self, String> {
        check(config)?;
        let (preset, name) = identify(config)?;
        let mut url = match (&config.base_url, variable(preset.base_url_variable)) {
            (Some(url), _) => parse_url(url, "`base_url`")?,
            (None, Some(url)) => parse_url(&url, preset.base_url_variable)?,
            (None, None) => parse_url(preset.base_url, "the provider's URL")?,
        };
        let is_own_host = Url::parse(preset.base_url).is_ok_and(|own| own.origin() == url.origin());
        url.set_path(&format!("{}/chat/completions", url.path().trim_end_matches('/')));

        let missing = |name: &str| format!("model `{label}` needs a key; set {name}");
        let key = match &config.key {
            Some(Key::Given(key)) => Some(key.0.expose_secret().trim().to_owned()),
            Some(Key::Variable(name)) => Some(variable(name).ok_or_else(|| missing(name))?),
            None => variable(preset.key_variable),
        };
        let key = key.filter(|key| !key.is_empty());
        // Other servers often need none.
        if key.is_none() && is_own_host {
            return Err(missing(preset.key_variable));
        }

        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let agent = concat!("depute/", env!("CARGO_PKG_VERSION"));
        headers.insert(USER_AGENT, HeaderValue::from_static(agent));
        if let Some(key) = &key {
            let bearer = header("authorization", &format!("Bearer {key}"));
            let unfit = |_| format!("the key for `{label}` holds a character that no key has");
            headers.insert(AUTHORIZATION, bearer.map_err(unfit)?.1);
        }
        let mut secrets: Vec<String> = key.into_iter().collect();
        for (name, value) in &config.headers {
            let value = value.0.expose_secret();
            let (name, sensitive) = header(name, value)?;
            headers.insert(name, sensitive);
            secrets.extend(value.split_whitespace().last().map(Into::into));
        }
        secrets.extend(url.query_pairs().map(|(_, value)| value.into_owned()));
        secrets.retain(|secret| secret.len() >= SHORTEST_SECRET);

        let maker = format!("{}/{name}", url.authority()).into();
        let mut dialect = preset.dialect.clone();
        if !is_own_host {
            // Other servers ignore or refuse OpenAI's newer name.
            dialect.max_tokens_field = "max_tokens";
        }
        Ok(Self {
            label: label.into(),
            url,
            headers,
            target: Arc::new(Target { model: name.into(), maker, dialect }),
            silence: config.timeout.unwrap_or(SILENCE),
            retries: config.retries.unwrap_or(RETRIES),
            secrets: secrets.into_iter().map(Into::into).collect(),
        })
    }

    /// Servers echo keys in their errors.
    pub(super) fn redact(&self, text: &str) -> String {
        let hide = |text: String, secret: &SecretString| {
            text.replace(secret.expose_secret(), "[redacted]")
        };
        self.secrets.iter().fold(text.to_owned(), hide)
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// A URL may hold a secret, so a fault names only where it came from.
fn parse_url(text: &str, source: &str) -> Result<Url, String> {
    match Url::parse(text.trim()) {
        Ok(url) if !url.username().is_empty() || url.password().is_some() => {
            Err(format!("{source} must not hold a user name or password; set a key or a header"))
        }
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        _ => Err(format!("{source} must be a URL that starts with http:// or https://")),
    }
}

fn header(name: &str, value: &str) -> Result<(HeaderName, HeaderValue), String> {
    let parsed = name.parse().map_err(|_| format!("`{name}` is not a valid header name"))?;
    let mut value: HeaderValue = value
        .parse()
        .map_err(|_| format!("the value of header `{name}` holds a control character"))?;
    value.set_sensitive(true);
    Ok((parsed, value))
}
