//! Calls on a stream of the CPU device: the worker that runs the stream runs the function.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::run_state::{RunState, Tickets, Waiter};
use super::site::Site;
use super::state::End;
use super::{Join, Mode};
use crate::Stream;
use crate::threads::queue::{Queue, Step, Turn};
use crate::threads::streams::{CallTicket, StreamState};

fn queue_of(stream: &Stream) -> Result<&Arc<Queue>> {
    let queue = stream.state().work();
    queue.check_room(1).map(|()| queue)
}

/// Queues the run `index` of a call. `is_attended` says whether the caller will wait for the run.
pub(super) fn queue(
    stream: &Stream,
    site: Arc<Site>,
    index: u64,
    is_attended: bool,
) -> Result<Option<Join>> {
    let (queue, state) = (queue_of(stream)?, stream.state().clone());
    let task = (!site.task.is_captured).then(|| site.task.clone());
    let (step, join) = match site.options.mode {
        Mode::Blocking => (queue.submit_step(is_attended, blocking_step(site, state, index)), None),
        Mode::Notify => {
            let call = CallTicket::default();
            let tickets = Tickets::new(&site.task, &call);
            let step = queue.submit(is_attended, move |turn| {
                let run = RunState::new(site, state, index, tickets, None);
                run.start_notification(Waiter::Cpu(turn), true);
            });
            call.issue(stream.state());
            (step, None)
        }
        Mode::JoinLater => {
            let call = CallTicket::default();
            let tickets = Tickets::new(&site.task, &call);
            let run = RunState::new(site, state, index, tickets, None);
            let join = Join::Cpu(run.clone());
            // A caller that would only wait for the snapshots takes them itself. Once asleep, it
            // could be woken on the core that the function gets, and stand behind it there.
            if is_attended && let Some(_turn) = queue.take_turn_if_idle() {
                call.issue(stream.state());
                run.start_unjoined();
                return Ok(Some(join));
            }
            let step = queue.submit(is_attended, move |_turn| run.start_unjoined());
            call.issue(stream.state());
            (step, Some(join))
        }
    };
    if let Some(task) = task {
        task.set_end(End::Stream, step);
    }
    Ok(join)
}

/// Queues the run `index` of several recorded calls, all of which block. `site_at` finds each of
/// `positions` in `source`, under the queue's lock.
pub(super) fn queue_series<T: Send + Sync + 'static>(
    stream: &Stream,
    index: u64,
    source: Arc<T>,
    positions: Range<usize>,
    site_at: impl Fn(&T, usize) -> Arc<Site> + Send + 'static,
) -> Result<()> {
    let (queue, stream) = (stream.state().work(), stream.state().clone());
    queue.check_room(positions.len())?;
    queue.push_series(source, positions, move |source, at| {
        blocking_step(site_at(source, at), stream.clone(), index)
    });
    Ok(())
}

/// Makes the step for one run of a blocking call. The run holds the stream's turn until it ends.
fn blocking_step(site: Arc<Site>, stream: Arc<StreamState>, index: u64) -> Step {
    Step::new(site.may_keep_gil, move |turn| {
        // A replay that is skipped has nothing to hold or to time, and needs only counting.
        if site.task.is_captured && site.is_skipped().unwrap_or(false) {
            drop(site.task.take_values(index, false));
            return site.task.settle(index, Ok(None));
        }
        let tickets = Tickets::default();
        if let Some(run) = RunState::new(site, stream, index, tickets, Some(turn)).start_blocking()
        {
            run.execute();
        }
    })
}

pub(super) fn join(stream: &Stream, run: &Arc<RunState>) -> Result<()> {
    let joined = run.clone();
    let step = move |turn: Turn| {
        joined.attach(Waiter::Cpu(turn));
        joined.start_stall();
    };
    run.site.task.set_end(End::Join, queue_of(stream)?.submit(false, step));
    Ok(())
}

/// Runs a brief `step` after the stream's earlier work: at once, if there is none.
pub(super) fn in_order(stream: &Stream, step: impl FnOnce() + Send + 'static) -> Result<()> {
    match queue_of(stream)? {
        queue if queue.timeline().is_idle() => step(),
        queue => queue.push(move |_turn| step()),
    }
    Ok(())
}
