//! A thread for long-lived connections, so that they can be used from any runtime.

use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::lock;

/// What the thread's tasks share.
pub(crate) trait Resident: Send + Sync + 'static {
    type Settings: Clone;

    fn new(settings: Self::Settings) -> Self;

    /// The last thing that the thread does.
    fn leave(&self) -> impl Future<Output = ()>;
}

/// It starts at first use, and again after a fork. Dropping it waits for the thread.
pub(crate) struct Background<R: Resident> {
    pub(crate) settings: R::Settings,
    thread: Mutex<Option<Thread<R>>>,
}

struct Thread<R> {
    process: u32,
    runtime: Handle,
    resident: Arc<R>,
    stop: oneshot::Sender<()>,
    handle: JoinHandle<()>,
}

impl<R: Resident> Background<R> {
    pub(crate) fn new(settings: R::Settings) -> Self {
        Self { settings, thread: Mutex::default() }
    }

    pub(crate) fn spawn<F: Future<Output: Send> + Send + 'static>(
        &self,
        work: impl FnOnce(Arc<R>) -> F,
    ) -> Result<tokio::task::JoinHandle<F::Output>, String> {
        let mut slot = lock(&self.thread);
        let thread = take_own(&mut slot).map_or_else(|| self.start(), Ok);
        let thread = slot.insert(thread.map_err(|error| format!("has no thread: {error}"))?);
        Ok(thread.runtime.spawn(work(thread.resident.clone())))
    }

    fn start(&self) -> std::io::Result<Thread<R>> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let (resident, (stop, stopped)) =
            (Arc::new(R::new(self.settings.clone())), oneshot::channel());
        let (own, runtime_handle) = (resident.clone(), runtime.handle().clone());
        let handle = std::thread::Builder::new().name("depute-io".into()).spawn(move || {
            runtime.block_on(async {
                let _ = stopped.await;
                own.leave().await;
            });
            runtime.shutdown_background();
        })?;
        Ok(Thread { process: std::process::id(), runtime: runtime_handle, resident, stop, handle })
    }
}

/// What came with a fork has no thread, and its connections are the parent's.
fn take_own<R>(slot: &mut Option<Thread<R>>) -> Option<Thread<R>> {
    std::mem::forget(slot.take_if(|thread| thread.process != std::process::id()));
    slot.take()
}

impl<R: Resident> Drop for Background<R> {
    fn drop(&mut self) {
        if let Some(Thread { stop, handle, .. }) = take_own(&mut lock(&self.thread)) {
            drop(stop);
            let _ = handle.join();
        }
    }
}
