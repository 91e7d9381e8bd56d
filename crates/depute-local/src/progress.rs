//! Telling a person about work that takes minutes.

use std::io::Write;

use indicatif::{ProgressBar, ProgressStyle};

use crate::hub::is_switched_on;

/// A bar on standard error that counts bytes. Where that is no terminal, the title is printed once.
pub(crate) fn bar(title: &str, bytes: u64) -> ProgressBar {
    if is_switched_on("HF_HUB_DISABLE_PROGRESS_BARS") {
        return ProgressBar::hidden();
    }
    let _ = writeln!(std::io::stderr(), "{title}");
    let style = ProgressStyle::with_template(
        "  {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {eta} left",
    );
    ProgressBar::new(bytes)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_finish(indicatif::ProgressFinish::AndClear)
}
