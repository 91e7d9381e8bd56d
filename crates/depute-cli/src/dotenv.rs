//! The `.env` file in the current folder.

use std::collections::HashMap;

use depute::Failure;

/// Sets the variables that are not set already. Call it before any thread starts.
pub(crate) fn load() -> Result<(), Failure> {
    if !std::path::Path::new(".env").is_file() {
        return Ok(());
    }
    let bytes = std::fs::read(".env")
        .map_err(|error| Failure::setup(format!(".env cannot be read: {error}")))?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let text: String = text.replace("\r\n", "\n").split(['\r', '\n']).map(keep_dollars).collect();
    let variables = dotenvy::from_read_iter(text.as_bytes()).collect::<Result<HashMap<_, _>, _>>();
    let variables = variables.map_err(|error| {
        // The error quotes the line, which may hold a key.
        let start = match &error {
            dotenvy::Error::LineParse(quoted, _) => text.find(quoted.trim()),
            _ => None,
        };
        let line = start.map_or(String::new(), |start| format!(":{}", text[..start].matches('\n').count() + 1));
        Failure::setup(format!(".env{line}: expected NAME=VALUE, or NAME='VALUE' if it has spaces, quotes or backslashes"))
    })?;
    for (name, value) in variables {
        if std::env::var_os(&name).is_none() && !value.contains('\0') {
            #[expect(unsafe_code, reason = "no other thread exists yet")]
            unsafe {
                std::env::set_var(name, value)
            };
        }
    }
    Ok(())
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
