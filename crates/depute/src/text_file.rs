//! Reading the files that people write.

use std::io::Read;
use std::path::Path;

/// The largest team file, skill or bundled file.
const MAX_BYTES: u64 = 4 << 20;

/// Reads UTF-8, or UTF-16 with a byte order mark. Every line ends in `\n`.
pub(crate) fn read(path: &Path) -> Result<String, String> {
    read_up_to(path, MAX_BYTES)
}

pub(crate) fn read_up_to(path: &Path, limit: u64) -> Result<String, String> {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(path);
    file.and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot be read: {error}"))?;
    if bytes.len() as u64 > limit {
        return Err(format!("is over the limit of {} MiB", limit >> 20));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed || text.contains('\0') {
        let line = text.lines().position(|line| line.contains(['\u{fffd}', '\0'])).unwrap_or(0) + 1;
        return Err(format!("is not UTF-8 text (line {line}); save it as UTF-8"));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Parses YAML with limits that refuse an alias bomb at once.
pub(crate) fn parse_yaml<T: serde::de::DeserializeOwned>(
    text: &str,
) -> Result<T, Box<serde_saphyr::Error>> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! { max_events: 300_000 },
        reject_unsupported_tags: true,
        strict_booleans: true,
        with_snippet: false,
    };
    serde_saphyr::from_str_with_options(text, options).map_err(Box::new)
}
