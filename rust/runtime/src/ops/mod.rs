//! All work is an [`Op`], and [`Op::submit`] is the one way to hand it over.
//!
//! `submit` validates the work, refuses what would escape a capture, and passes it to its
//! [`Target`]. The code behind it checks nothing again.
//!
//! | Target | Order | Takes |
//! |---|---|---|
//! | A stream | First in, first out | Transfers, calls, signals, waits, command buffers |
//! | A stream, done on return | The same, and `submit` waits | Transfers, calls |
//! | A device's queue ([`queue`]) | Semaphores alone | Transfers, calls, command buffers, allocations |
//! | A command buffer ([`commands`]) | As recorded, in each run | Transfers, calls, launches |

mod allocate_copy;
mod commands;
mod queue;
mod signal;
mod wait;

use std::sync::Arc;

use anyhow::Result;

use commands::Program;
pub use commands::{CommandBuffer, Launch};
pub use queue::Order;
pub(crate) use queue::are_all_idle;

use crate::calls::{Call, LONGEST_STALL, Mode, Recorded, Task};
use crate::memory::HostWrites;
use crate::threads::timeline::Timepoint;
use crate::{Buffer, Device, Kind, Semaphore, Stream, Transfer, View, require};

/// One piece of work. It keeps alive all that it uses.
#[allow(
    clippy::large_enum_variant,
    reason = "copies are the common case, and a box would cost them an allocation"
)]
pub enum Op {
    /// A copy, a conversion or a fill.
    Transfer(Transfer),
    Call(Call),
    /// Raises a semaphore to a value, or fails it if earlier work has failed.
    Signal(Semaphore, u64),
    /// Holds later work back until a semaphore has reached `value`. If the semaphore fails, or after
    /// `max_stall` seconds, the stream goes on and the wait fails as a call does.
    Wait {
        semaphore: Semaphore,
        value: u64,
        max_stall: f64,
    },
    /// Whatever another library queues on the stream that it is given.
    Launch(Arc<dyn Launch>),
    /// One run of each of some command buffers. [`Op::execute`] makes it.
    Execute(Vec<Arc<Program>>),
    /// Gives memory to a buffer from [`Buffer::deferred`].
    Allocate(Buffer),
    /// Takes that memory away. Work that starts to use the buffer later fails.
    Release(Buffer),
    /// What a command buffer turns a call into, so that it can run many times.
    Recorded(Recorded),
    /// In a command buffer, the join of the recorded call at this position.
    Join(usize),
}

/// Where an [`Op`] goes.
pub enum Target<'a> {
    /// The work runs after the stream's earlier work, or is captured if the stream is capturing.
    Stream(&'a Stream),
    /// The work runs after the stream's earlier work. `submit` waits for it, and returns its
    /// failure. For a call with `join=False`, `submit` waits only until the arguments are copied,
    /// and a later join that names no stream waits for the function.
    DoneOnReturn {
        stream: &'a Stream,
        /// The thread's current GPU stream. The work is refused if that stream is capturing, too.
        current: Option<&'a Stream>,
    },
    /// The work runs in the device's queue, once the order's waits are over. A later failure fails
    /// the order's signals. If the order has no signals, `check` raises the failure.
    Queue(&'a Device, Order),
    /// The work is appended to a command buffer that is still recording.
    Commands(&'a CommandBuffer),
}

/// What [`Op::submit`] gives back.
#[derive(Default)]
pub struct Submitted {
    /// The task of a call. In a queue a call has none, as its signals stand for it.
    pub task: Option<Task>,
    /// On a stream, the end of this work and of all before it. Work that was captured has not been
    /// queued, so the timepoint does not cover it.
    pub timepoint: Option<Timepoint>,
}

impl Target<'_> {
    pub fn device(&self) -> &Device {
        match self {
            Target::Stream(stream) | Target::DoneOnReturn { stream, .. } => stream.device(),
            Target::Queue(device, _) => device,
            Target::Commands(commands) => commands.device(),
        }
    }
}

impl Op {
    /// Returns the call, if this operation is a call that a command buffer has recorded.
    fn recorded(&self) -> Option<&Recorded> {
        if let Op::Recorded(call) = self { Some(call) } else { None }
    }

    /// Runs command buffers that have ended, one after another. With none it does nothing, and in
    /// a queue only passes its waits on to its signals.
    pub fn execute<'a>(buffers: impl IntoIterator<Item = &'a CommandBuffer>) -> Result<Op> {
        buffers.into_iter().map(CommandBuffer::program).collect::<Result<_>>().map(Op::Execute)
    }

    /// Validates the work and hands it to `target`. An error means that nothing was queued, unless
    /// the work is done on return.
    ///
    /// Any thread may call it. For a GPU it can block while the driver's launch queue is full, so
    /// the caller must hold no lock that a host function needs.
    #[inline]
    pub fn submit(self, target: Target) -> Result<Submitted> {
        self.validate(self.name_for(&target), target.device())?;
        self.refuse_to_escape_capture(&target)?;
        if let (Op::Call(_), Target::Stream(stream) | Target::DoneOnReturn { stream, .. }) =
            (&self, &target)
        {
            stream.raise_unhandled()?;
        }
        let is_unjoined =
            matches!(&self, Op::Call(it) if it.signature.options.mode == Mode::JoinLater);
        let writes_at_join = is_unjoined.then(|| HostWrites::of(self.destinations()));
        let (mut task, timepoint) = match target {
            Target::Stream(stream) if is_unjoined => {
                (self.queue_on(stream)?, Some(stream.timepoint()))
            }
            Target::Stream(stream) => (self.queue_noting(stream)?, Some(stream.timepoint())),
            Target::DoneOnReturn { stream, .. } => (self.run_on(stream)?, None),
            Target::Queue(device, order) => {
                (queue::submit(device, self, order).map(|()| None)?, None)
            }
            Target::Commands(commands) => (commands.record(self)?, None),
        };
        if let (Some(task), Some(writes)) = (&mut task, writes_at_join) {
            task.writes_at_join = writes;
        }
        Ok(Submitted { task, timepoint })
    }

    /// Returns the name that errors and traces give this work when it goes to `target`.
    pub fn name_for(&self, target: &Target) -> &'static str {
        if let Target::Queue(..) = target { self.name_in_queue() } else { self.name() }
    }

    /// Returns the arrays that this work writes, apart from those that a command buffer writes.
    pub fn destinations(&self) -> impl Iterator<Item = &View> {
        let (transfer, signature) = match self {
            Op::Transfer(transfer) => (Some(transfer), None),
            Op::Call(Call { signature, .. }) | Op::Recorded(Recorded { signature, .. }) => {
                (None, Some(signature))
            }
            _ => (None, None),
        };
        let outs = signature.into_iter().flat_map(|signature| signature.destinations());
        transfer.into_iter().flat_map(Transfer::destinations).chain(outs)
    }

    fn name(&self) -> &'static str {
        match self {
            Op::Transfer(transfer) => transfer.operation(),
            Op::Call(_) | Op::Recorded(_) => "call",
            Op::Signal(..) => "signal",
            Op::Wait { .. } => "wait",
            Op::Launch(_) => "launch",
            Op::Execute(_) => "execute",
            Op::Allocate(_) => "queue_alloca",
            Op::Release(_) => "queue_dealloca",
            Op::Join(_) => "join",
        }
    }

    fn name_in_queue(&self) -> &'static str {
        match self.name() {
            "copy" | "fill" => "queue_copy",
            "convert" => "queue_convert",
            "call" => "queue_call",
            "execute" => "queue_execute",
            name => name,
        }
    }

    /// Returns an upper bound on the bytes that this work moves.
    fn nbytes(&self) -> usize {
        match self {
            Op::Transfer(transfer) => transfer.nbytes(),
            Op::Call(Call { signature, .. }) | Op::Recorded(Recorded { signature, .. }) => {
                signature.nbytes()
            }
            Op::Execute(programs) => {
                programs.iter().map(|program| program.nbytes()).fold(0, usize::saturating_add)
            }
            Op::Allocate(buffer) | Op::Release(buffer) => buffer.nbytes(),
            Op::Signal(..) | Op::Wait { .. } | Op::Launch(_) | Op::Join(_) => 0,
        }
    }

    /// Checks the work for `device`. A transfer has checked its own arrays when it was made.
    fn validate(&self, name: &str, device: &Device) -> Result<()> {
        match self {
            Op::Transfer(transfer) => transfer.check_reach(device),
            Op::Call(call) => call.signature.check(name, device),
            Op::Signal(semaphore, value) => semaphore.check_rises(name, *value),
            Op::Wait { max_stall, .. } => {
                require!(
                    *max_stall > 0.0 && *max_stall <= LONGEST_STALL,
                    Value,
                    "{name}: max_stall is {max_stall}; give seconds above 0 and up to {LONGEST_STALL}"
                );
                Ok(())
            }
            Op::Execute(programs) => programs.iter().try_for_each(|it| it.check(name, device)),
            Op::Allocate(buffer) | Op::Release(buffer) => {
                require!(
                    buffer.device().same_hardware(device),
                    Value,
                    "{name}: the buffer is on {} and not on {device}; use its own device",
                    buffer.device()
                );
                Ok(())
            }
            Op::Launch(_) | Op::Recorded(_) | Op::Join(_) => Ok(()),
        }
    }

    /// Refuses work that a capture in progress could not hold. It would run now, and never in a
    /// replay.
    fn refuse_to_escape_capture(&self, target: &Target) -> Result<()> {
        let (stream, current, why) = match (target, self) {
            (Target::DoneOnReturn { stream, .. }, Op::Transfer(transfer))
                if stream.runs_on_this_thread(transfer) =>
            {
                return Ok(());
            }
            (Target::DoneOnReturn { stream, current }, _) => (
                stream,
                *current,
                "this work has an unpinned host array and no stream=, so it would run once now \
                 and not be captured; use pinned memory or pass stream=",
            ),
            (Target::Stream(stream), Op::Signal(..) | Op::Wait { .. }) => (
                stream,
                None,
                "a replay cannot use the same value of a semaphore again; signal and wait outside \
                 the capture",
            ),
            (Target::Stream(stream), Op::Execute(_)) => (
                stream,
                None,
                "a command buffer cannot run inside another graph; queue the commands themselves \
                 in the capture",
            ),
            _ => return Ok(()),
        };
        require!(
            !(stream.is_capturing()? || current.map_or(Ok(false), Stream::is_capturing)?),
            Value,
            "{}: the stream is being captured, and {why}",
            self.name()
        );
        Ok(())
    }

    /// Calls [`Op::queue_on`], and notes which host memory the work writes, so that a reader of
    /// that memory waits for the work.
    #[inline]
    fn queue_noting(self, stream: &Stream) -> Result<Option<Task>> {
        let writes = HostWrites::of(self.destinations());
        let programs =
            if let Op::Execute(programs) = &self { programs.clone() } else { Vec::new() };
        let task = self.queue_on(stream)?;
        stream.note_writes(&writes);
        programs.iter().for_each(|program| stream.note_writes(&program.host_writes));
        Ok(task)
    }

    /// Queues work that has been validated.
    #[inline]
    fn queue_on(self, stream: &Stream) -> Result<Option<Task>> {
        let queued = match self {
            Op::Call(call) => return call.queue(stream).map(Some),
            Op::Transfer(transfer) => stream.transfer(&transfer),
            Op::Signal(semaphore, value) => signal::queue(stream, semaphore, value),
            Op::Wait { semaphore, value, max_stall } => {
                wait::queue(stream, semaphore, value, max_stall)
            }
            Op::Execute(programs) => programs.into_iter().try_for_each(|it| it.execute(stream)),
            other => Err(other.not_for("a stream")),
        };
        queued.map(|()| None)
    }

    /// Runs work that has been validated, and waits for it.
    fn run_on(self, stream: &Stream) -> Result<Option<Task>> {
        match self {
            Op::Call(call) => call.run(stream).map(Some),
            Op::Transfer(transfer) => stream.transfer_now(&transfer).map(|()| None),
            other => Err(other.not_for("work that is done on return")),
        }
    }

    /// The error for a target that does not take this kind of work.
    fn not_for(&self, target: &str) -> anyhow::Error {
        Kind::Value
            .error(format_args!("{}: this operation is not available for {target}", self.name()))
    }
}
