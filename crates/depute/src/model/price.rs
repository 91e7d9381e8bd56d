//! What a call costs.

use std::sync::atomic::{AtomicBool, Ordering};

use genai_prices::{PriceRequest, UsageKey};

use crate::Usage;

/// A model's prices, in US dollars for a million tokens.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Price {
    /// For input.
    pub input: f64,
    /// For output.
    pub output: f64,
    /// For input that is read from the cache; by default the price of input.
    pub cache_read: Option<f64>,
    /// For input that is written to the cache; by default the price of input.
    pub cache_write: Option<f64>,
}

impl Price {
    /// Prices with no separate ones for the cache.
    pub fn new(input: f64, output: f64) -> Self {
        Self { input, output, cache_read: None, cache_write: None }
    }

    fn rates(&self) -> [f64; 4] {
        [
            self.input,
            self.output,
            self.cache_read.unwrap_or(self.input),
            self.cache_write.unwrap_or(self.input),
        ]
    }

    pub(super) fn is_valid(&self) -> bool {
        self.rates().iter().all(|rate| (0.0..1e9).contains(rate))
    }
}

/// Where a model's prices come from.
#[derive(Default)]
pub(super) struct Tariff {
    pub(super) given: Option<Price>,
    /// The provider's and the model's names in the price table.
    pub(super) listing: Option<(&'static str, String)>,
    pub(super) bills_reasoning_apart: bool,
    /// The table turned out not to have it.
    pub(super) is_unlisted: AtomicBool,
}

impl Tariff {
    /// Sets the cost: by the given price, else as the provider reported it, else by the table.
    pub(super) fn apply(&self, usage: &mut Usage) {
        let Usage {
            input_tokens: input, cache_read_tokens: read, cache_write_tokens: written, ..
        } = *usage;
        let output = usage
            .output_tokens
            .saturating_add(u64::from(self.bills_reasoning_apart) * usage.reasoning_tokens);
        // With no count there is no cost to work out, and it must not pass for zero.
        if input == 0 && output == 0 {
            return;
        }
        if let Some(price) = &self.given {
            let counts =
                [input.saturating_sub(read).saturating_sub(written), output, read, written];
            usage.cost = Some(
                counts
                    .iter()
                    .zip(price.rates())
                    .map(|(count, rate)| *count as f64 * rate / 1e6)
                    .sum(),
            );
        }
        let listing = self.listing.as_ref().filter(|_| !self.is_unlisted.load(Ordering::Relaxed));
        let (None, Some((provider, model))) = (usage.cost, listing) else { return };
        let counts = genai_prices::Usage::from([
            (UsageKey::INPUT_TOKENS, input as f64),
            (UsageKey::OUTPUT_TOKENS, output as f64),
            (UsageKey::CACHE_READ_TOKENS, read as f64),
            (UsageKey::CACHE_WRITE_TOKENS, written as f64),
        ]);
        match genai_prices::calculate(&PriceRequest::new(model, &counts).with_provider_id(provider))
        {
            Ok(price) => usage.cost = Some(price.total_price),
            Err(error) => self
                .is_unlisted
                .store(error.kind() == genai_prices::ErrorKind::ModelNotFound, Ordering::Relaxed),
        }
    }
}
