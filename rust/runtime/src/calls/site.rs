//! What all runs of one call share: its arrays, as the host sees them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::Result;
use smallvec::SmallVec;

use super::run_state::RunState;
use super::state::{Closer, TaskState};
use super::{Options, Output, Signature};
use crate::backend::cpu::is_zero;
use crate::threads::lock;
use crate::{Device, Operand};

/// The arguments or the outputs of a call. Most calls have one of each.
pub(super) type Sourced<T> = SmallVec<[(T, Source); 1]>;

/// The runtime's work around a function with arrays this small takes only microseconds.
const BRIEF_BYTES: usize = 256 << 10;

pub(super) struct Site {
    pub task: Arc<TaskState>,
    /// On a GPU `when` is `None` here, since the kernel reads that flag.
    pub options: Options,
    pub on_gpu: bool,
    /// An eager call's run empties this, so that the arguments are released when that run ends.
    pub args: Mutex<Sourced<Operand>>,
    pub outs: Sourced<Output>,
    /// The runs that were abandoned while their function still ran.
    late: Mutex<Vec<Weak<RunState>>>,
    has_late: AtomicBool,
    pub threads: Option<usize>,
    /// Whether a worker of the CPU device may come to a run with the GIL still held.
    pub may_keep_gil: bool,
    _closer: Option<Arc<Closer>>,
}

/// How an operand on the host relates to the array that the user passed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    /// It is the user's own host array.
    Itself,
    /// It is pinned staging, to or from which a GPU copies the whole array.
    Staged,
    /// It is staging for just the selected slices. The user's array has `extent` slices.
    Selected { extent: usize },
}

impl Site {
    /// A site of a GPU. With a `closer`, the call is captured or recorded.
    pub fn new(
        task: Arc<TaskState>,
        closer: Option<Arc<Closer>>,
        options: Options,
        args: Sourced<Operand>,
        outs: Sourced<Output>,
    ) -> Site {
        Site {
            task,
            options,
            on_gpu: true,
            args: Mutex::new(args),
            outs,
            late: Mutex::default(),
            has_late: AtomicBool::new(false),
            threads: None,
            may_keep_gil: false,
            _closer: closer,
        }
    }

    /// A site of the CPU device, whose operands are the user's own arrays.
    pub fn on_cpu(
        task: Arc<TaskState>,
        closer: Option<Arc<Closer>>,
        Signature { args, outs, options }: Signature,
        device: &Device,
    ) -> Arc<Site> {
        let operands = args.iter().chain(outs.iter().map(|out| &out.operand));
        let nbytes = operands.map(Operand::nbytes).fold(0, usize::saturating_add);
        let mut site = Arc::new(Site::new(task, closer, options, Sourced::new(), Sourced::new()));
        // Filling it in place saves moving the operands several times.
        let new = Arc::get_mut(&mut site).expect("nothing else has it yet");
        (new.on_gpu, new.threads) = (false, device.host_threads());
        new.may_keep_gil = new.task.needs_gil && nbytes <= BRIEF_BYTES;
        let own_args = new.args.get_mut().expect("nothing has locked it yet");
        args.into_iter().for_each(|arg| own_args.push((arg, Source::Itself)));
        outs.into_iter().for_each(|out| new.outs.push((out, Source::Itself)));
        site
    }

    pub fn max_stall(&self) -> Duration {
        Duration::from_secs_f64(self.options.max_stall)
    }

    pub fn add_late_run(&self, run: Weak<RunState>) {
        let mut late = lock(&self.late);
        late.push(run);
        self.has_late.store(true, Ordering::Release);
    }

    /// Whether an abandoned run is still in use, so that a new one must not start.
    pub fn has_late_run(&self) -> bool {
        self.has_late.load(Ordering::Acquire) && {
            let mut late = lock(&self.late);
            late.retain(|run| run.upgrade().is_some_and(|run| run.is_in_use()));
            self.has_late.store(!late.is_empty(), Ordering::Release);
            !late.is_empty()
        }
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
