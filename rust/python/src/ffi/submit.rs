//! The one way in which Python hands work to a stream, a queue or a command buffer.

use anyhow::Result;
use hostline_runtime::calls::Mode;
use hostline_runtime::{self as runtime, Device, Op, Order, Transfer};

use super::call::PyTask;
use super::commands::commands_of;
use super::timeline::fence_of;
use crate::array::operands::Imports;
use crate::array::target::{self, ChosenStream};
use crate::array::{self, Lease, Writes};
use crate::calls::refuse_to_block_loop;
use crate::streams::{device_of, frameworks};
use crate::{Gil, Raised, guard, without_gil};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        type Object = crate::Object;
    }

    enum TargetKind {
        Stream,
        Queue,
        Commands,
    }

    /// Where work goes, as the caller's arguments say it.
    struct Target<'a> {
        kind: TargetKind,
        /// A `stream=` argument, a device or a command buffer.
        object: &'a Object,
        /// Only a queue reads these two.
        wait: &'a Object,
        signal: &'a Object,
    }
}

pub use bridge::{Target, TargetKind};

impl<'a> Target<'a> {
    /// Calls [`guard`] with the operation's name for this target. `names` has its name on a stream,
    /// in a queue and in a command buffer, in that order.
    #[inline]
    pub fn guard<T>(
        &self,
        names: [&'static str; 3],
        body: impl FnOnce(Gil) -> Result<T>,
    ) -> Result<T, Raised> {
        guard(names[usize::from(self.kind.repr)], body)
    }

    /// Returns the `stream=` argument, if the work goes to a stream.
    pub fn stream(&self) -> Option<&'a crate::Object> {
        (self.kind == TargetKind::Stream).then_some(self.object)
    }

    /// Returns an importer that borrows a transfer's arrays for as long as this target needs them.
    pub fn imports(&self) -> Imports {
        Imports::new(self.stream().map_or(Lease::Long, Lease::of))
    }

    /// Submits work that imports no arrays, such as a signal or a wait.
    pub fn submit_alone(&self, op: Op) -> Result<()> {
        self.submit(op, &mut self.imports()).map(drop)
    }

    /// Submits work whose arrays came through `imports`, and returns its task if it has one.
    #[inline]
    pub fn submit(&self, op: Op, imports: &mut Imports) -> Result<Option<PyTask>> {
        let gil = self.object.gil();
        match self.kind {
            TargetKind::Stream => submit_to_stream(gil, op, &imports.choose_stream(self.object)?),
            TargetKind::Queue => {
                let (wait, signal) =
                    (fence_of(self.wait, "wait")?, fence_of(self.signal, "signal")?);
                let device = device_of(self.object)?;
                submit(gil, op, runtime::Target::Queue(&device, Order { wait, signal }))
            }
            _ => commands_of(self.object)?.record(gil, op),
        }
    }
}

/// Does what [`Target::submit`] does, for a stream that has been chosen already.
#[inline]
pub fn submit_to_stream(gil: Gil, op: Op, chosen: &ChosenStream) -> Result<Option<PyTask>> {
    let stream = &chosen.stream;
    if let (Op::Call(call), true) = (&op, chosen.done_on_return) {
        let remedy = "pass stream= so that the call does not block, and await its task";
        refuse_to_block_loop(gil, &*call.function, remedy)?;
    }
    let current = match &op {
        _ if !chosen.done_on_return => return submit(gil, op, runtime::Target::Stream(stream)),
        Op::Transfer(transfer) if ran_briefly(gil, transfer, chosen)? => return Ok(None),
        Op::Call(_) if stream.gpu().is_none() => target::current_gpu_stream(gil)?,
        _ => None,
    };
    submit(gil, op, runtime::Target::DoneOnReturn { stream, current: current.as_ref() })
}

/// Runs a transfer at once, keeping the GIL, if it is done on return and takes only microseconds.
/// Returns whether it ran.
#[inline]
pub fn ran_briefly(gil: Gil, transfer: &Transfer, chosen: &ChosenStream) -> Result<bool> {
    // The check for a tracer would add a tenth to the time of a tiny copy. It is skipped for NumPy
    // arrays, which no tracer could record anyway.
    if chosen.has_tensors {
        frameworks::refuse_tracers(gil)?;
    }
    if !(chosen.done_on_return && chosen.stream.transfer_if_brief(transfer)?) {
        return Ok(false);
    }
    transfer.destinations().try_for_each(|view| array::note_write(gil, view)).map(|()| true)
}

/// Submits work that will run once, and tells torch which tensors it writes.
fn submit(gil: Gil, op: Op, target: runtime::Target) -> Result<Option<PyTask>> {
    frameworks::refuse_tracers(gil)?;
    if may_block(target.device()) && !matches!(op, Op::Transfer(_)) {
        frameworks::prepare_torch_for_gpu_waits(gil)?;
    }
    let mut writes = Writes::default();
    op.destinations().for_each(|view| writes.add(gil, view));
    let writes_at_join =
        matches!(&op, Op::Call(it) if it.signature.options.mode == Mode::JoinLater);
    let at_join = if writes_at_join { std::mem::take(&mut writes) } else { Writes::default() };
    let waits = matches!(target, runtime::Target::DoneOnReturn { .. });
    let submitted = match waits || may_block(target.device()) {
        true => without_gil(gil, || op.submit(target)),
        false => op.submit(target),
    };
    // Work that is done on return may have written a part before it failed or was interrupted.
    let noted = if waits || submitted.is_ok() { writes.note() } else { Ok(()) };
    let task = submitted?.task.map(|task| PyTask::new(gil, task, at_join));
    noted.map(|()| task)
}

/// Returns whether queuing work can block, which is so only in a GPU's driver. On the CPU device
/// the caller keeps the GIL, since releasing it would hand it to a worker for every call.
fn may_block(device: &Device) -> bool {
    device.context().is_some()
}

/// Runs `queue`, which queues work for `device`, and gives up the GIL for it if that can block.
pub fn queue_on<T>(gil: Gil, device: &Device, queue: impl FnOnce() -> T + Send) -> T {
    if may_block(device) { without_gil(gil, queue) } else { queue() }
}
