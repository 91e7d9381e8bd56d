//! The database file: who may read it, and which format it has.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind::AlreadyExists};
#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use rusqlite::{Connection, OpenFlags, Transaction, TransactionBehavior};
use rusqlite_migration::{M, Migrations};

use super::{Fault, Place};
use crate::lock;

/// Each takes the file to the next format. One that has been released never changes.
const MIGRATIONS: [M; 1] = [M::up(include_str!("format-1.sql"))];
const APPLICATION_ID: i64 = 0x4465_7074;
/// How long another process may keep us from writing.
const PATIENCE: Duration = Duration::from_secs(60);

/// Makes the file if there is none, and returns the path by which all processes know it.
pub(super) fn create(path: &Path) -> Result<PathBuf, Fault> {
    // Closing any handle to a file drops all of this process's SQLite locks on it, so the file is
    // opened here only when it is new, and before another thread can connect.
    static CREATING: Mutex<()> = Mutex::new(());
    let _creating = lock(&CREATING);
    path.parent().map(private_folder).transpose()?;
    match private_file().create_new(true).open(path) {
        Err(error) if error.kind() != AlreadyExists => Err(error.into()),
        _ if path.is_dir() => Err(Fault::Other("is a folder; name a file in it".into())),
        _ => Ok(std::fs::canonicalize(path)?),
    }
}

pub(super) fn connect(place: &Place) -> Result<Connection, Fault> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let mut connection = Connection::open_with_flags(&place.path, flags)?;
    connection.busy_timeout(PATIENCE)?;
    connection.set_prepared_statement_cache_capacity(32);
    if format(&connection)? < MIGRATIONS.len() {
        let _alone = place.presence.lock_setup()?;
        if format(&connection)? == 0 {
            // It may be an empty file that another program made. SQLite's own files copy its mode.
            #[cfg(unix)]
            std::fs::set_permissions(&place.path, PermissionsExt::from_mode(0o600))?;
            connection
                .execute_batch("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL")?;
        }
        Migrations::from_slice(&MIGRATIONS).to_latest(&mut connection).map_err(
            |error| match error {
                rusqlite_migration::Error::RusqliteError { err, .. } => err.into(),
                other => Fault::Other(format!("cannot be upgraded: {other}")),
            },
        )?;
    }
    connection.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
         PRAGMA secure_delete = ON",
    )?;
    Ok(connection)
}

/// The file's format, which is 0 if it is empty. Anything that we must not touch is a fault.
fn format(connection: &Connection) -> Result<usize, Fault> {
    let (application, version, tables): (i64, i64, i64) = connection.query_row(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
         FROM pragma_application_id, pragma_user_version",
        [],
        |row| row.try_into(),
    )?;
    if application != APPLICATION_ID && (application, version, tables) != (0, 0, 0) {
        return Err(Fault::Other("is another program's database; name another file".into()));
    }
    known(version)
}

fn known(version: i64) -> Result<usize, Fault> {
    let latest = MIGRATIONS.len();
    usize::try_from(version).ok().filter(|version| *version <= latest).ok_or_else(|| {
        Fault::Other(format!(
            "has the newer format {version}, and this version reads up to {latest}; upgrade Depute"
        ))
    })
}

/// Begins to write, unless a newer version has upgraded the file since it was opened.
pub(super) fn begin(connection: &mut Connection) -> Result<Transaction<'_>, Fault> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    known(transaction.prepare_cached("PRAGMA user_version")?.query_row([], |row| row.get(0))?)?;
    Ok(transaction)
}

/// Gives back the space of deleted rows, and clears their text from the write-ahead log.
pub(super) fn shrink(connection: &Connection) -> Result<(), Fault> {
    connection.pragma_query(None, "incremental_vacuum", |_| Ok(()))?;
    Ok(connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?)
}

pub(super) fn private_folder(path: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    builder.mode(0o700);
    builder.recursive(true).create(path)
}

pub(super) fn private_file() -> OpenOptions {
    let mut options = File::options();
    #[cfg(unix)]
    options.mode(0o600);
    options.write(true);
    options
}
