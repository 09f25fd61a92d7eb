//! A call's function that relays each run to the child.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use smallvec::SmallVec;

use super::connection::{Connection, Pending};
use super::process::Process;
use super::wire::{Request, Thrown};
use crate::backend::cpu::copy_on_host;
use crate::calls::{Function, Run};
use crate::threads::lock;
use crate::{Buffer, Owner, View, gpu};

/// Staging that takes a few microseconds to copy.
const COPIED_BYTES: usize = 64 << 10;

/// Its call must be in place, so that all results are staged. The child then writes only staging,
/// which the run holds until the child has answered, however late.
pub struct RemoteFunction {
    process: Arc<Process>,
    name: Arc<str>,
    recipe: Vec<u8>,
    /// An eager call belongs to the child that it was queued for. A captured one, which may never
    /// run, has none, and goes to the child of the moment.
    pending: Mutex<Option<Pending>>,
}

/// The value of a task whose handler answered with bytes.
pub struct Returned(pub Vec<u8>);

/// What the task of a remote function is fed. Each run gives `bytes` to the child's handler.
pub struct Fed {
    pub bytes: Vec<u8>,
    /// What the bytes name, and the child opens.
    pub _owner: Option<Owner>,
}

impl RemoteFunction {
    /// Each run gives `recipe` to the child's [`super::Handler`].
    pub fn new(process: Arc<Process>, name: Arc<str>, recipe: Vec<u8>) -> Result<RemoteFunction> {
        let pending = Mutex::new(Some(Pending::new(process.open_connection()?)));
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
        let value = child.exchange(&request)?.map_err(Thrown::into_report)?;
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
        let current = || self.process.connection().map(Pending::new);
        self.relay(run, &pending.or_else(current).expect("a child has come up").0)
    }

    fn staging(
        &self,
        nbytes: usize,
        context: Option<&'static gpu::Context>,
    ) -> Option<Result<Buffer>> {
        let arena = &self.process.arena;
        // Pinning shared memory may wait for every stream, and so for this very thread. An eager
        // call takes ordinary staging instead, and pays for a copy, unless that would be a long one.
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
