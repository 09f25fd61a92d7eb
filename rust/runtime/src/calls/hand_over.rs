//! Limits how long a parked stream waits for a step that the poller has handed to a worker.
//!
//! Such a step starts the run's own alarm. But every worker may be busy, or no thread may be had,
//! so the time before the step starts needs an alarm too.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::reason::Reason;
use crate::threads::lock;
use crate::threads::pool::Job;
use crate::threads::process::is_exiting;
use crate::threads::watchdog::{Alarm, Expire, Subject};

/// The worker and the watchdog race to take the step.
struct HandOver<Step> {
    step: Mutex<Option<Step>>,
    limit: Duration,
}

/// Returns a job that calls `step` with `None`. If no worker has started that job within `limit`,
/// the watchdog calls `step` instead, with the reason for which its run must fail.
pub(super) fn limited(limit: Duration, step: impl FnOnce(Option<Reason>) + Send + 'static) -> Job {
    let shared = Arc::new(HandOver { step: Mutex::new(Some(step)), limit });
    let alarm = Alarm::after(limit, Arc::downgrade(&shared) as _);
    Box::new(move || {
        let Some(step) = lock(&shared.step).take() else { return };
        // The alarm is cancelled here. If it could not even be set, that error fails the run.
        let failure = alarm.map(drop).err();
        step(failure.map(Reason::Raised));
    })
}

impl<Step: FnOnce(Option<Reason>) + Send> Expire for HandOver<Step> {
    fn subject(&self) -> Option<Subject> {
        Some(Subject::Function)
    }

    fn expire(&self) {
        let Some(step) = lock(&self.step).take() else { return };
        step(Some(if is_exiting() { Reason::Exiting } else { Reason::NoWorker(self.limit) }));
    }
}
