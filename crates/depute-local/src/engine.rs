//! Generating text, and remembering prompts so that they are read only once.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use depute::{ErrorKind, Failure, Usage};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::TokEnv;
use llguidance::{Matcher, ParserFactory};

use crate::llama::{Cache, Config, Llama};
use crate::store::Files;
use crate::vocabulary::Vocabulary;

/// How many tokens of earlier prompts are kept. The default model needs 0.4 MB for each.
const REMEMBERED_TOKENS: usize = 3072;
/// A prompt is read in pieces of this size, between which a run can be cancelled.
const PIECE: usize = 256;

pub(crate) struct Engine {
    llama: Llama,
    pub(crate) vocabulary: Arc<Vocabulary>,
    grammars: ParserFactory,
    /// The most recently used last.
    remembered: Vec<Cache>,
}

/// How tokens are chosen.
pub(crate) struct Sampling {
    pub(crate) temperature: f32,
    pub(crate) random: fastrand::Rng,
    pub(crate) max_tokens: usize,
}

/// A prompt that has been read, and the reply so far.
pub(crate) struct Draft {
    cache: Cache,
    scores: Vec<f32>,
    pub(crate) usage: Usage,
}

impl Engine {
    pub(crate) fn load(files: &Files) -> Result<Self> {
        let config = Config::read(&files.config)?;
        let vocabulary = Arc::new(Vocabulary::load(&files.tokenizer, config.vocab_size)?);
        let damaged =
            || format!("cannot load {}; delete it to make it again", files.weights.display());
        let llama = Llama::load(config, &files.weights).with_context(damaged)?;
        let mut grammars = ParserFactory::new_simple(&(vocabulary.clone() as TokEnv))?;
        grammars.quiet();
        Ok(Self { llama, vocabulary, grammars, remembered: Vec::new() })
    }

    /// Reads a prompt, starting from the remembered one that shares the most with it.
    pub(crate) fn read(&mut self, prompt: &[u32], is_wanted: &dyn Fn() -> bool) -> Result<Draft> {
        let (length, context) = (prompt.len(), self.llama.config.context());
        if length >= context {
            let message =
                format!("the prompt has {length} tokens, and the model's context holds {context}");
            bail!(Failure::new(ErrorKind::ContextOverflow, message));
        }
        // The last token is always read, since that is what scores the next.
        let shared = |cache: &Cache| {
            cache.tokens.iter().zip(&prompt[..length - 1]).take_while(|(a, b)| a == b).count()
        };
        let nearest = self.remembered.iter().max_by_key(|cache| shared(cache));
        let mut cache = nearest
            .map_or_else(|| Ok(self.llama.empty_cache()), |cache| cache.prefix(shared(cache)))?;
        let (mut scores, mut usage) = (Vec::new(), Usage::default());
        (usage.input_tokens, usage.cache_read_tokens) = (length as u64, cache.tokens.len() as u64);
        for piece in prompt[cache.tokens.len()..].chunks(PIECE) {
            ensure!(is_wanted(), "the run was cancelled");
            scores = self.llama.forward(piece, &mut cache)?;
        }
        Ok(Draft { cache, scores, usage })
    }

    /// How likely the next token is to be one that `matches`.
    pub(crate) fn chance_of(&self, draft: &Draft, matches: &dyn Fn(&[u8]) -> bool) -> f32 {
        let top = draft.scores.iter().copied().fold(f32::MIN, f32::max);
        let (mut matching, mut all) = (0.0, 0.0);
        for (token, score) in (0..).zip(&draft.scores) {
            let (word, weight) = (self.vocabulary.bytes(token), (score - top).exp());
            matching += if !word.is_empty() && matches(word) { weight } else { 0.0 };
            all += weight;
        }
        matching / all
    }

    /// Writes until the model or the grammar ends the reply, or `take` declines more. Says whether
    /// that came before the token limit.
    pub(crate) fn write(
        &self,
        draft: &mut Draft,
        grammar: Option<String>,
        sampling: &mut Sampling,
        take: &mut dyn FnMut(&[u8]) -> bool,
    ) -> Result<bool> {
        let parser =
            grammar.map(|text| self.grammars.create_parser(TopLevelGrammar::from_lark(text)));
        let parser = parser.transpose().context("a schema cannot be turned into a grammar")?;
        let mut matcher = parser.map(|parser| Matcher::new(Ok(parser)));
        let mut room =
            sampling.max_tokens.min(self.llama.config.context() - draft.cache.tokens.len());
        loop {
            let tokens = match &mut matcher {
                Some(matcher) => sampling.choose_within(&draft.scores, matcher)?,
                None => vec![sampling.choose(draft.scores.iter().copied())],
            };
            if tokens[0] == self.vocabulary.turn_end {
                return Ok(true);
            }
            let Some(left) = room.checked_sub(tokens.len()) else { return Ok(false) };
            room = left;
            draft.usage.output_tokens += tokens.len() as u64;
            let wants_more = tokens.iter().all(|token| take(self.vocabulary.bytes(*token)));
            if !wants_more || matcher.as_ref().is_some_and(Matcher::is_stopped) {
                return Ok(true);
            }
            draft.scores = self.llama.forward(&tokens, &mut draft.cache)?;
        }
    }

    pub(crate) fn remember(&mut self, Draft { cache, .. }: Draft) {
        self.remembered.retain(|old| !cache.tokens.starts_with(&old.tokens));
        self.remembered.push(cache);
        let total =
            |all: &[Cache]| all.iter().map(|cache| cache.tokens.len().max(128)).sum::<usize>();
        while self.remembered.len() > 1 && total(&self.remembered) > REMEMBERED_TOKENS {
            self.remembered.remove(0);
        }
    }
}

impl Sampling {
    /// The likeliest token after adding Gumbel noise is a draw from the softmax.
    fn choose(&mut self, scores: impl Iterator<Item = f32>) -> u32 {
        if self.temperature == 0.0 {
            return likeliest(scores);
        }
        let mut noise = || -(-self.random.f32().max(f32::MIN_POSITIVE).ln()).ln();
        likeliest(scores.map(|score| score / self.temperature + noise()))
    }

    /// One token that the grammar allows, and all that it then forces, which cost no choice.
    fn choose_within(&mut self, scores: &[f32], matcher: &mut Matcher) -> Result<Vec<u32>> {
        let allowed = matcher.compute_mask()?;
        let masked = (0..).zip(scores).map(|(token, score)| match allowed.is_allowed(token) {
            true => *score,
            false => f32::NEG_INFINITY,
        });
        let token = self.choose(masked);
        matcher.consume_token(token)?;
        let forced = if matcher.is_stopped() { Vec::new() } else { matcher.consume_ff_tokens() };
        Ok([token].into_iter().chain(forced).collect())
    }
}

fn likeliest(scores: impl Iterator<Item = f32>) -> u32 {
    (0..).zip(scores).max_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(token, _)| token)
}
