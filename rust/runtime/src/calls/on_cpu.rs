//! Calls on a stream of the CPU device: the worker that runs the stream runs the function.

use std::sync::Arc;

use anyhow::Result;

use super::run::Waiter;
use super::site::Site;
use super::{Join, Mode, Run};
use crate::Stream;
use crate::threads::queue::{Hold, Queue};

fn queue_of(stream: &Stream) -> Result<&Arc<Queue>> {
    let queue = stream.state().work();
    queue.check_room().map(|()| queue)
}

fn holding(_hold: Hold) -> Waiter {
    Waiter::Cpu { _hold, _landing: None }
}

/// Queues the run `index` of a call. It `is_attended` if the caller waits for it.
pub(super) fn queue(
    stream: &Stream,
    site: Arc<Site>,
    index: u64,
    is_attended: bool,
) -> Result<Option<Join>> {
    let (queue, state) = (queue_of(stream)?, stream.state().clone());
    match site.options.mode {
        Mode::Blocking => queue.push_as(is_attended, move |hold| {
            let run = Run::new(site, state, index);
            if run.block(holding(hold)) {
                run.execute();
            }
        }),
        Mode::Notify => {
            let step = move |hold| Run::new(site, state, index).notify(holding(hold), true);
            queue.push_as(is_attended, step);
        }
        Mode::Deferred => {
            let run = Run::new(site, state, index);
            let join = Join::Cpu(run.clone());
            queue.push_as(is_attended, move |_hold| run.defer());
            return Ok(Some(join));
        }
    }
    Ok(None)
}

pub(super) fn join(stream: &Stream, run: Arc<Run>) -> Result<()> {
    let (queue, _landing) = (queue_of(stream)?, run.site().task.landing());
    queue.push(move |_hold| {
        run.attach(Waiter::Cpu { _hold, _landing });
        run.start_stall();
    });
    Ok(())
}

/// Runs a brief `step` after the stream's earlier work: at once, if there is none.
pub(super) fn in_order(stream: &Stream, step: impl FnOnce() + Send + 'static) -> Result<()> {
    match queue_of(stream)? {
        queue if queue.backlog() == 0 => step(),
        queue => queue.push(move |_hold| step()),
    }
    Ok(())
}
