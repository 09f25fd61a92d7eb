//! Why a semaphore has failed.

use std::sync::{Arc, Mutex};

use crate::calls::Failure;
use crate::threads::lock;
use crate::threads::process::{LetGo, let_go_at_exit};
use crate::{Fault, Kind};

/// A shared handle. Operations that are skipped because of it pass it on unchanged.
#[derive(Clone)]
pub(crate) struct SemaphoreFailure(Arc<Details>);

struct Details {
    /// All that went wrong. It is what other processes are told.
    message: String,
    /// The failed work that is behind it, with that failure's first line. It may refer to Python
    /// objects, so the exit takes it away.
    cause: Mutex<Option<(String, Failure)>>,
    /// Whether the semaphore was dropped before its signal, so that nobody can ask it about this.
    is_of_dropped: bool,
}

impl LetGo for Details {
    fn let_go(self: Arc<Self>) {
        let _cause = lock(&self.cause).take();
    }
}

impl SemaphoreFailure {
    pub fn new(message: impl Into<String>) -> SemaphoreFailure {
        let (message, cause) = (message.into(), Mutex::default());
        SemaphoreFailure(Arc::new(Details { message, cause, is_of_dropped: false }))
    }

    /// What the waiters of a semaphore get when its last handle is dropped.
    pub fn of_dropped() -> SemaphoreFailure {
        let message =
            "a semaphore that this work waits for was dropped before its signal; keep it alive";
        let (message, cause) = (message.into(), Mutex::default());
        SemaphoreFailure(Arc::new(Details { message, cause, is_of_dropped: true }))
    }

    pub fn is_of_dropped(&self) -> bool {
        self.0.is_of_dropped
    }

    pub fn caused_by(error: &anyhow::Error) -> SemaphoreFailure {
        let failure = SemaphoreFailure::new(format!("{error:#}"));
        if let Some(cause) = error.downcast_ref::<Failure>() {
            *lock(&failure.0.cause) = Some((error.to_string(), cause.clone()));
            let_go_at_exit(&failure.0);
        }
        failure
    }

    /// The failed work that is behind it, and how many handles of this value there are.
    pub fn cause(&self) -> Option<(Failure, usize)> {
        let cause = self.0.cause.try_lock().ok()?.as_ref()?.1.clone();
        Some((cause, Arc::strong_count(&self.0)))
    }

    pub fn message(&self) -> &str {
        &self.0.message
    }

    pub fn to_error(&self) -> anyhow::Error {
        let fault = |text: &str| Fault {
            kind: Kind::Semaphore,
            message: format!("the semaphore has failed: {text}"),
        };
        match &*lock(&self.0.cause) {
            Some((heading, cause)) => anyhow::Error::new(cause.clone()).context(fault(heading)),
            None => fault(self.message()).into(),
        }
    }
}
