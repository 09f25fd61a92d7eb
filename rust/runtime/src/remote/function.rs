//! A call's function that relays each run to the child.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use smallvec::SmallVec;

use super::connection::{Connection, PendingCall};
use super::process::Process;
use super::wire::{Request, Thrown};
use crate::backend::cpu::copy_on_host;
use crate::calls::{Function, Run};
use crate::threads::lock;
use crate::{Buffer, Owner, View, gpu};

/// An eager GPU call of up to this size is copied into the arena, which takes a few microseconds.
const COPIED_BYTES: usize = 64 << 10;

/// A function that runs in the child.
///
/// Its call must be in place, so that all results are staged. The child then writes only staging,
/// which the run keeps until the child has answered, even after a timeout.
pub struct RemoteFunction {
    process: Arc<Process>,
    name: Arc<str>,
    recipe: Vec<u8>,
    /// The child that an eager call was queued for. This is `None` for a captured call, whose
    /// replays go to whichever child is running then.
    pending: Mutex<Option<PendingCall>>,
}

/// The value of a task whose handler answered with bytes.
pub struct Returned(pub Vec<u8>);

/// What the task of a remote function is fed. Each run gives `bytes` to the child's handler.
pub struct Fed {
    pub bytes: Vec<u8>,
    /// Keeps alive the shareable objects that `bytes` names, until the child has opened them.
    pub _owner: Option<Owner>,
}

impl RemoteFunction {
    /// Each run gives `recipe` to the child's [`super::Handler`].
    pub fn new(process: Arc<Process>, name: Arc<str>, recipe: Vec<u8>) -> Result<RemoteFunction> {
        let pending = Mutex::new(Some(PendingCall::new(process.open_connection()?)));
        Ok(RemoteFunction { process, name, recipe, pending })
    }

    fn relay(&self, run: &Run, child: &Arc<Connection>) -> Result<()> {
        let arena = &self.process.arena;
        let (mut arrays, mut copies) = (SmallVec::new(), SmallVec::<[_; 2]>::new());
        let arg_count = run.args().len();
        for (position, view) in run.args().iter().chain(run.outs()).enumerate() {
            if let Some(staged) = arena.locate(view) {
                arrays.push(staged);
                continue;
            }
            let block = arena.allocate(view.nbytes(), None)?;
            let copy = View::new(block, 0, view.layout().to_dense(), view.dtype())?;
            // An output is copied too, so that the child finds its zeros and no other call's bytes.
            copy_on_host(view, &copy, None)?;
            arrays.extend(arena.locate(&copy));
            copies.push((copy, (position >= arg_count).then_some(view)));
        }
        let (recipe, is_replay) = (&self.recipe, run.is_replay());
        let fed = run.values().and_then(|values| values.downcast_ref::<Fed>());
        let values = fed.map_or(&[][..], |fed| &fed.bytes);
        let request =
            Request { recipe, values, run: Some(run.index()), is_replay, arg_count, arrays };
        let value = child.round_trip(&request)?.map_err(Thrown::into_report)?;
        for (copy, out) in &copies {
            out.map_or(Ok(()), |out| copy_on_host(copy, out, None))?;
        }
        run.finish((!value.is_empty()).then(|| Box::new(Returned(value)) as Owner));
        Ok(())
    }
}

impl Function for RemoteFunction {
    fn name(&self) -> Arc<str> {
        self.name.clone()
    }

    fn run(&self, run: &Run) -> Result<()> {
        if self.process.arena.is_inherited() {
            return self.process.check_open();
        }
        let pending = lock(&self.pending).take();
        let current = || self.process.connection().map(PendingCall::new);
        self.relay(run, &pending.or_else(current).expect("a child has come up").0)
    }

    fn staging(
        &self,
        nbytes: usize,
        context: Option<&'static gpu::Context>,
    ) -> Option<Result<Buffer>> {
        let arena = &self.process.arena;
        // Pinning more of the arena may wait for every stream, and a stream may be waiting for this
        // thread. So an eager call uses ordinary staging and is copied, if it is small or if
        // pinning could deadlock now.
        let is_eager = || lock(&self.pending).is_some();
        let copies = |context: &gpu::Context| {
            is_eager()
                && (nbytes <= COPIED_BYTES
                    || context.has_waiting_call() && !arena.has_pinned(nbytes))
        };
        (!arena.is_inherited() && !context.is_some_and(copies))
            .then(|| arena.allocate(nbytes, context))
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn note_capture(&self) {
        lock(&self.pending).take();
    }
}
