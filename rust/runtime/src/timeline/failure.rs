//! Why a semaphore has failed.

use std::sync::{Arc, Mutex};

use crate::calls::Failure;
use crate::threads::lock;
use crate::threads::process::{LetGo, let_go_at_exit};
use crate::{Fault, Kind};

/// It is passed down a chain unchanged.
#[derive(Clone)]
pub(crate) struct SemaphoreFailure(Arc<Details>);

/// A message, and the failure of the call that it is about.
struct Details(String, Mutex<Option<Failure>>);

impl LetGo for Details {
    fn let_go(self: Arc<Self>) {
        let _cause = lock(&self.1).take();
    }
}

impl SemaphoreFailure {
    pub fn new(message: impl Into<String>) -> SemaphoreFailure {
        SemaphoreFailure(Arc::new(Details(message.into(), Mutex::default())))
    }

    pub fn caused_by(error: &anyhow::Error) -> SemaphoreFailure {
        match error.downcast_ref::<Failure>() {
            Some(failure) => {
                let details =
                    Arc::new(Details(error.to_string(), Mutex::new(Some(failure.clone()))));
                let_go_at_exit(&details);
                SemaphoreFailure(details)
            }
            None => SemaphoreFailure::new(format!("{error:#}")),
        }
    }

    pub fn message(&self) -> &str {
        &self.0.0
    }

    pub fn to_error(&self) -> anyhow::Error {
        let Details(message, cause) = &*self.0;
        let message = format!("the semaphore has failed: {message}");
        let fault = Fault { kind: Kind::Semaphore, message };
        match &*lock(cause) {
            Some(cause) => anyhow::Error::new(cause.clone()).context(fault),
            None => fault.into(),
        }
    }
}
