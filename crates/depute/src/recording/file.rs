//! A recording as a file.

use std::io::Write;
use std::path::Path;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::Recording;
use crate::log::FORMAT;
use crate::{Error, text_file};

/// The largest exported run that is read.
const MAX_BYTES: u64 = 1 << 30;

impl Recording {
    /// Reads a file that [`Recording::save`] or `depute export` wrote.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let read = text_file::read_up_to(path, MAX_BYTES).and_then(|text| parse(&text));
        read.map_err(|fault| Error::setup(format!("{} {fault}", path.display())))
    }

    /// Writes it to a file that only its owner can read. A file that is there is replaced.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        let write = || {
            let mut file =
                tempfile::NamedTempFile::new_in(std::path::absolute(path)?.with_file_name(""))?;
            file.write_all(self.to_json().as_bytes())?;
            file.as_file().sync_all()?;
            file.persist(path).map(drop).map_err(std::io::Error::from)
        };
        write().map_err(|error| {
            Error::setup(format!("cannot write {}: {}", path.display(), error.kind()))
        })
    }
}

fn parse(text: &str) -> Result<Recording, String> {
    #[derive(Deserialize)]
    struct File<'a> {
        format: u32,
        #[serde(borrow)]
        entries: Vec<&'a RawValue>,
    }
    let not_ours = |error| format!("is not a whole exported run ({error}); export it again");
    let File { format, entries } = serde_json::from_str(text).map_err(not_ours)?;
    if format > FORMAT {
        return Err(format!(
            "has format {format}, and this version reads up to {FORMAT}; upgrade Depute"
        ));
    }
    let log = entries.iter().enumerate().map(|(index, entry)| {
        serde_json::from_str(entry.get())
            .map_err(|error| format!("has a damaged entry, number {}: {error}", index + 1))
    });
    Recording::new(log.collect::<Result<_, _>>()?)
        .map_err(|error| format!("cannot be used: {error}"))
}
