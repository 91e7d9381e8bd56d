//! Which writers are alive.
//!
//! A process that writes holds a lock on a file of its own. The system lets go of it however the
//! process ends, so a crashed run is free at once and a frozen one is never taken for dead.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::file::{private_file, private_folder};
use crate::lock;

const SETUP: &str = "setup";

pub(super) struct Presence {
    folder: PathBuf,
    own: Mutex<Option<Own>>,
}

struct Own {
    name: Arc<str>,
    process: u32,
    _lock: File,
}

impl Presence {
    pub(super) fn beside(database: &Path) -> Self {
        let mut folder = database.as_os_str().to_owned();
        folder.push("-locks");
        Self { folder: folder.into(), own: Mutex::default() }
    }

    /// Keeps other processes from setting up until the file is dropped.
    pub(super) fn lock_setup(&self) -> io::Result<File> {
        private_folder(&self.folder)?;
        let file = private_file().create(true).open(self.folder.join(SETUP))?;
        file.lock()?;
        Ok(file)
    }

    /// The name of our own lock, which is taken at first use.
    pub(super) fn name(&self) -> io::Result<Arc<str>> {
        let mut own = lock(&self.own);
        if let Some(own) = &*own {
            return Ok(own.name.clone());
        }
        // No other process has a file that it has yet to lock, so all unlocked ones can go.
        let _alone = self.lock_setup()?;
        for entry in fs::read_dir(&self.folder)? {
            let path = entry?.path();
            if !path.ends_with(SETUP) && !is_locked(&path)? {
                let _ = fs::remove_file(path);
            }
        }
        let name =
            format!("{:016x}", getrandom::u64().map_err(|e| io::Error::other(e.to_string()))?);
        let file = private_file().create_new(true).open(self.folder.join(&name))?;
        file.lock()?;
        Ok(own
            .insert(Own { name: name.into(), process: std::process::id(), _lock: file })
            .name
            .clone())
    }

    pub(super) fn is_alive(&self, name: &str) -> io::Result<bool> {
        if lock(&self.own).as_ref().is_some_and(|own| *own.name == *name) {
            return Ok(true);
        }
        Ok(u64::from_str_radix(name, 16).is_ok() && is_locked(&self.folder.join(name))?)
    }

    /// A child that kept its parent's lock open would keep that parent's runs from being resumed.
    pub(super) fn forget_if_forked(&self) {
        lock(&self.own).take_if(|own| own.process != std::process::id());
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.forget_if_forked();
        if let Some(own) = lock(&self.own).take() {
            let _ = fs::remove_file(self.folder.join(&*own.name));
        }
    }
}

fn is_locked(path: &Path) -> io::Result<bool> {
    match File::open(path).map(|file| file.try_lock_shared()) {
        Ok(Ok(())) => Ok(false),
        Ok(Err(TryLockError::WouldBlock)) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Ok(Err(TryLockError::Error(error))) | Err(error) => Err(error),
    }
}
