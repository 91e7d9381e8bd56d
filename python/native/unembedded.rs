//! Takes the place of `embedded` where tokio was built without `--cfg tokio_unstable`, as it is
//! when `RUSTFLAGS` is set. There is then no such engine, and all runs go to the thread.

use std::os::fd::RawFd;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use crate::runtime::Task;

pub(crate) enum Embedded {}

impl Embedded {
    pub(crate) fn start() -> std::io::Result<Option<Arc<Self>>> {
        Ok(None)
    }

    pub(crate) fn fd(&self) -> Option<RawFd> {
        match *self {}
    }

    pub(crate) fn spawn(&self, _: Task) -> Option<Task> {
        match *self {}
    }

    pub(crate) fn turn(&self, _: impl FnOnce()) -> Option<Duration> {
        match *self {}
    }

    pub(crate) fn forget_alarms(&self) {}

    pub(crate) fn finish(&self, _: &mpsc::Receiver<()>) {}

    pub(crate) fn stop_all() {}
}
