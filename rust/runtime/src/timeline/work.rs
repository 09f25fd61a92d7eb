//! What a queue operation does once it is let go.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use anyhow::Result;

use crate::backend::gpu::{Enqueue, GpuStream};
use crate::calls::{Call, Failure};
use crate::failure::Origin;
use crate::{Buffer, Deadline, Device, DeviceKind, Kind, Stream, Transfer, View, require};

/// A copy of this size takes about as long as handing it to a worker.
const BRIEF_BYTES: usize = 64 << 10;
const BRIEF_COMMANDS: usize = 64;
/// A generous bound on the bytes that one launch of a copy moves.
const BYTES_A_LAUNCH: usize = 4 << 20;
/// The launches of a copy that goes through pinned staging, at the least.
const STAGED_LAUNCHES: usize = 32;

/// Recorded work, as the queues see it. Any thread may call these.
pub(crate) trait Executable: Send + Sync {
    /// How many commands it has.
    fn len(&self) -> usize;

    fn nbytes(&self) -> usize;

    /// Whether it has calls, or on a GPU transfers that read an index or a count.
    fn can_fail(&self) -> bool;

    /// For the CPU device and no calls: runs it on this thread.
    fn run_here(&self, device: &Device) -> Result<()>;

    /// For a GPU: queues it. The caller keeps it until its end.
    fn launch(&self, stream: &GpuStream) -> Result<()>;

    /// Runs it on an idle stream, waits, and returns its first failure.
    fn run(&self, stream: &Stream) -> Result<()>;
}

#[allow(
    clippy::large_enum_variant,
    reason = "copies are the common case, and a box would cost them"
)]
pub(crate) enum Work {
    Transfer(Transfer),
    Call(Call),
    Execute(Vec<Arc<dyn Executable>>),
    Allocate(Buffer),
    Release(Buffer),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Placement {
    /// On a worker, which nothing can hold up.
    Host,
    /// On a GPU's stream that it may share, since it always ends and cannot fail by itself.
    SharedStream,
    /// On a stream of its own, while a worker waits to learn whether its functions succeed.
    OwnStream,
}

impl Transfer {
    /// Runs it for `device`'s queue, from one of its workers, and waits for it.
    pub(crate) fn run_for_queue(&self, device: &Device) -> Result<()> {
        if !self.is_on_host() {
            let run = |stream: &Stream| {
                stream.transfer_and_wait(self)?.map_or(Ok(()), |it| Err(it.to_error()))
            };
            return device.with_idle_stream(run);
        }
        // A released buffer is a misuse of the queue, and not a failure of the transfer.
        self.resolved()?.run_here(device.host_threads()).map_err(|error| {
            let origin = Origin { stream: device.default_stream().clone(), captured: None };
            Failure::of_transfer(self.heading(), error, origin).to_error()
        })
    }
}

impl Work {
    pub fn name(&self) -> &'static str {
        match self {
            Work::Transfer(transfer) if transfer.operation() == "convert" => "queue_convert",
            Work::Transfer(_) => "queue_copy",
            Work::Call(_) => "queue_call",
            Work::Execute(_) => "queue_execute",
            Work::Allocate(_) => "queue_alloca",
            Work::Release(_) => "queue_dealloca",
        }
    }

    pub(super) fn placement(&self, device: &Device) -> Placement {
        match self {
            Work::Transfer(transfer) if transfer.is_on_host() => Placement::Host,
            Work::Transfer(transfer) if transfer.can_fail() => Placement::OwnStream,
            Work::Allocate(_) | Work::Release(_) => Placement::Host,
            Work::Call(_) => Placement::OwnStream,
            Work::Execute(programs) if programs.iter().any(|it| it.can_fail()) => {
                Placement::OwnStream
            }
            _ if device.kind() == DeviceKind::Cpu => Placement::Host,
            _ => Placement::SharedStream,
        }
    }

    /// Whether the thread that queues it may as well run or issue it.
    pub(super) fn is_brief(&self, placement: Placement) -> bool {
        match (self, placement) {
            (_, Placement::OwnStream) => false,
            (Work::Transfer(_), Placement::SharedStream) => !self.is_staged(),
            (_, Placement::SharedStream) | (Work::Release(_), _) => true,
            // A GPU that is short of memory waits for its frees.
            (Work::Allocate(buffer), _) => buffer.is_host(),
            (Work::Execute(programs), _) if programs.iter().any(|it| it.len() > BRIEF_COMMANDS) => {
                false
            }
            (_, Placement::Host) => self.nbytes() <= BRIEF_BYTES,
        }
    }

    fn is_staged(&self) -> bool {
        let is_pageable = |view: &View| view.buffer().is_pageable();
        matches!(self, Work::Transfer(transfer) if transfer.views().any(is_pageable))
    }

    pub fn nbytes(&self) -> usize {
        match self {
            Work::Transfer(transfer) => transfer.nbytes(),
            Work::Call(call) => call.signature.nbytes(),
            Work::Execute(programs) => programs.iter().map(|program| program.nbytes()).sum(),
            Work::Allocate(buffer) | Work::Release(buffer) => buffer.nbytes(),
        }
    }

    /// About how much of a stream's launch queue it takes.
    pub fn launches(&self) -> usize {
        let fixed = match self {
            Work::Execute(programs) => programs.iter().map(|program| program.len()).sum(),
            _ if self.is_staged() => STAGED_LAUNCHES,
            _ => 0,
        };
        1 + fixed + self.nbytes() / BYTES_A_LAUNCH
    }

    /// Does the work of [`Placement::Host`] or [`Placement::OwnStream`], and waits for it.
    pub fn run(&self, device: &Device) -> Result<()> {
        self.attempt(|| match self {
            Work::Transfer(transfer) => transfer.run_for_queue(device),
            // Its release may have come first, if nothing orders the two.
            Work::Allocate(buffer) => buffer.commit().or_else(|error| match Kind::of(&error) {
                Kind::Value => Ok(()),
                _ => Err(error),
            }),
            Work::Release(buffer) => {
                buffer.release();
                Ok(())
            }
            Work::Call(call) => device
                .with_idle_stream(|stream| call.clone().queue(stream)?.result(Deadline::NEVER)),
            Work::Execute(programs) if self.placement(device) == Placement::Host => {
                programs.iter().try_for_each(|program| program.run_here(device))
            }
            Work::Execute(programs) => device.with_idle_stream(|stream| {
                programs.iter().try_for_each(|program| program.run(stream))
            }),
        })
    }

    /// Queues the work of [`Placement::SharedStream`].
    pub fn issue(&self, work: &mut Enqueue) -> Result<()> {
        self.attempt(|| match self {
            // It reads no index, so only the host's part of it can fail, for want of memory.
            Work::Transfer(transfer) => work.transfer(&transfer.resolved()?, None),
            Work::Execute(programs) => {
                programs.iter().try_for_each(|program| program.launch(work.stream()))
            }
            _ => unreachable!("it has another placement"),
        })
    }

    /// Even a panic must end in the signals, or their waiters would hang.
    fn attempt(&self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        require!(
            !crate::threads::process::is_exiting(),
            Runtime,
            "{}: the process is exiting; wait for its signal before the exit",
            self.name()
        );
        let panicked = |_| Err(Kind::Runtime.error(format_args!("{} panicked", self.name())));
        catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked)
    }
}
