//! The `.env` file in the current folder.

use std::collections::HashMap;

use crate::{Failure, text_file};

/// The variables in `./.env`, if there is such a file. The library never applies them by itself.
pub fn read_dotenv() -> Result<HashMap<String, String>, Failure> {
    let path = std::path::Path::new(".env");
    if !path.is_file() {
        return Ok(HashMap::new());
    }
    let text = text_file::read(path).map_err(|fault| Failure::setup(format!(".env {fault}")))?;
    let text: String = text.lines().map(keep_dollars).collect();
    let variables = dotenvy::from_read_iter(text.as_bytes()).collect::<Result<HashMap<_, _>, _>>();
    variables.map_err(|error| {
        // The error quotes the line, which may hold a key.
        let start = match &error {
            dotenvy::Error::LineParse(quoted, _) => text.find(quoted.trim()),
            _ => None,
        };
        let line = start.map_or(String::new(), |start| format!(":{}", text[..start].matches('\n').count() + 1));
        Failure::setup(format!(".env{line}: expected NAME=VALUE, or NAME='VALUE' if it has spaces, quotes or backslashes"))
    })
}

/// Only `${NAME}` stands for a variable. The parser would also take `$word` out of a password.
fn keep_dollars(line: &str) -> String {
    let is_literal =
        line.split_once('=').is_some_and(|(_, value)| value.trim_start().starts_with('\''));
    match is_literal {
        true => format!("{line}\n"),
        false => line.replace("\\$", "$").replace('$', "\\$").replace("\\${", "${") + "\n",
    }
}
