//! From a file's model and settings keys to [`Settings`].

use std::time::Duration;

use super::TeamFile;
use super::format::{ClosingMode, ModelEntry, SettingsView};
use super::syntax::{At, Mistake, Short};
use crate::{Closing, Model, Settings};

impl TeamFile {
    fn named_model(&self, name: &str) -> Model {
        let (provider, rest) = name.trim().split_once(':').unwrap_or((name.trim(), ""));
        self.providers.get(provider).map_or_else(|| Model::new(name), |make| make(rest))
    }

    /// The model for agents that name none: the file's, else the lead's, else the program's.
    pub(super) fn shared_model(&self) -> Result<Model, Mistake> {
        let leads = || self.file.agents.first()?.1.as_ref()?.settings().model;
        let written = self.file.model.as_ref().or_else(leads).map(|entry| self.model_of(entry));
        let fallback = self.default_model.as_ref().filter(|_| !self.names_a_model());
        let model = written.transpose()?.or_else(|| Some(self.named_model(fallback?)));
        self.forced(model.unwrap_or_else(Model::inherit))
    }

    fn names_a_model(&self) -> bool {
        self.file.agents.values().flatten().any(|agent| agent.settings().model.is_some())
    }

    fn forced(&self, written: Model) -> Result<Model, Mistake> {
        let Some(name) = &self.forced_model else { return Ok(written) };
        let forced = self.named_model(name);
        let mistake =
            |fault| Mistake { place: None, message: format!("the model `{name}`: {fault}") };
        forced.check().map_err(mistake)?;
        Ok(forced.or(&written))
    }

    fn model_of(&self, entry: &At<Short<ModelEntry>>) -> Result<Model, Mistake> {
        let mut model =
            entry.name.as_deref().map_or_else(Model::inherit, |name| self.named_model(name));
        if let Some(url) = &entry.base_url {
            model = model.base_url(url);
        }
        if let Some(variable) = &entry.api_key_env {
            model = model.api_key_env(variable);
        }
        if let Some(silence) = &entry.timeout {
            model = model.timeout(seconds(silence)?);
        }
        if let Some(retries) = entry.retries {
            model = model.retries(retries);
        }
        for (name, value) in entry.headers.iter().flatten() {
            model = model.header(name, value);
        }
        model.check().map_err(|fault| entry.mistake(fault))?;
        Ok(model)
    }

    pub(super) fn settings(&self, view: &SettingsView) -> Result<Settings, Mistake> {
        let mut settings = Settings::new();
        settings.model = view.model.map(|entry| self.forced(self.model_of(entry)?)).transpose()?;
        settings.introduction = view.introduction.map(Into::into);
        settings.knowledge_cutoff = view.knowledge_cutoff.map(Into::into);
        settings.debug = view.debug;
        settings.closing = match (view.closing_mode, view.closing_text) {
            (Some(mode), None) => return Err(mode.mistake("this needs a `final_instruction_text`")),
            (mode, text) => text.map(|text| match mode.map(|mode| **mode) {
                Some(ClosingMode::Overwrite) => Closing::Overwrite(text.into()),
                Some(ClosingMode::Append) | None => Closing::Append(text.into()),
            }),
        };
        let checked = |settings: Settings, place| match settings.fault.clone() {
            Some(message) => Err(Mistake { place: Some(place), message }),
            None => Ok(settings),
        };
        if let Some(entry) = view.date_time {
            let text = format!("{} {}", entry.date, entry.time.as_deref().unwrap_or_default());
            let zone = entry.timezone.as_deref().unwrap_or("UTC");
            settings = checked(settings.date_time(&text, zone), entry.place())?;
        }
        for (name, given) in &view.parameters {
            if let Some((value, place)) = given {
                settings = checked(settings.parameter(name, value.clone()), *place)?;
            }
        }
        if let Some(fields) = view.extra_body {
            let extended =
                fields.iter().fold(settings, |all, (name, value)| all.extra(name, value.clone()));
            settings = checked(extended, fields.place())?;
        }
        Ok(settings)
    }
}

pub(super) fn seconds(value: &At<f64>) -> Result<Duration, Mistake> {
    let duration = Duration::try_from_secs_f64(**value).ok().filter(|duration| !duration.is_zero());
    duration.ok_or_else(|| value.mistake("`timeout` must be a number of seconds above 0"))
}
