//! What is known about each provider.

use depute_core::suggest;
use depute_core::wire::Dialect;

/// One provider.
#[derive(Debug)]
pub(crate) struct Preset {
    /// The first name is the usual one.
    pub(crate) names: &'static [&'static str],
    pub(crate) base_url: &'static str,
    pub(crate) base_url_variable: &'static str,
    pub(crate) key_variable: &'static str,
    pub(crate) dialect: Dialect,
}

pub(crate) static PRESETS: [Preset; 1] = [Preset {
    names: &["openai", "openai-chat"],
    base_url: "https://api.openai.com/v1",
    base_url_variable: "OPENAI_BASE_URL",
    key_variable: "OPENAI_API_KEY",
    dialect: Dialect { max_tokens_field: "max_completion_tokens" },
}];

pub(crate) fn find(name: &str) -> Result<&'static Preset, String> {
    if name == "local" {
        return Err("`local` is the embedded model; in Rust, use `depute_local::model()`".into());
    }
    PRESETS.iter().find(|preset| preset.names.contains(&name)).ok_or_else(|| {
        let names = PRESETS.iter().flat_map(|preset| preset.names).copied().chain(["local"]);
        format!("unknown provider `{name}`; {}", suggest(name, names))
    })
}
