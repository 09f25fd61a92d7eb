//! What all runs of one call share: its arrays, as the host sees them.

use std::sync::atomic::{AtomicIsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;

use super::state::{Closer, TaskState};
use super::{Options, Output, Signature};
use crate::backend::cpu::is_zero;
use crate::threads::lock;
use crate::{Device, Operand};

pub(super) struct Site {
    pub task: Arc<TaskState>,
    /// On a GPU, the kernel reads the flag, and it is not here.
    pub options: Options,
    pub on_gpu: bool,
    /// An eager call's run takes them, so that they go when it has ended.
    pub args: Mutex<Vec<(Operand, Source)>>,
    pub outs: Vec<(Output, Source)>,
    /// Functions that have timed out and still run.
    pub late: AtomicIsize,
    pub threads: Option<usize>,
    _closer: Option<Arc<Closer>>,
}

/// What a host operand is to the user's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    Itself,
    /// Staging that a GPU moves all of its array to or from.
    Staged,
    /// Staging for just the selected slices, of an array that has so many.
    Selected {
        extent: usize,
    },
}

impl Site {
    /// With a `closer`, the call is captured or recorded.
    pub fn new(
        task: Arc<TaskState>,
        closer: Option<Arc<Closer>>,
        options: Options,
        args: Vec<(Operand, Source)>,
        outs: Vec<(Output, Source)>,
    ) -> Site {
        let (args, late) = (Mutex::new(args), AtomicIsize::new(0));
        Site { task, options, on_gpu: true, args, outs, late, threads: None, _closer: closer }
    }

    pub fn on_cpu(
        task: Arc<TaskState>,
        closer: Option<Arc<Closer>>,
        signature: Signature,
        device: &Device,
    ) -> Arc<Site> {
        let Signature { args, outs, options } = signature;
        let args = args.into_iter().map(|arg| (arg, Source::Itself)).collect();
        let outs = outs.into_iter().map(|out| (out, Source::Itself)).collect();
        let site = Site::new(task, closer, options, args, outs);
        Arc::new(Site { on_gpu: false, threads: device.host_threads(), ..site })
    }

    pub fn max_stall(&self) -> Duration {
        Duration::from_secs_f64(self.options.max_stall)
    }

    pub fn has_late_run(&self) -> bool {
        self.late.load(Ordering::Acquire) > 0
    }

    pub fn is_skipped(&self) -> Result<bool> {
        self.options.when.as_ref().map_or(Ok(false), |flag| Ok(is_zero(&*flag.resolved()?)))
    }

    /// Lets go of an eager call's arguments.
    pub fn end_args(&self) {
        if !self.task.is_captured {
            let _args = std::mem::take(&mut *lock(&self.args));
        }
    }
}
