//! The kernel launches and copies that one call puts on its stream.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::params::{
    self, AWAIT_ANSWER, AWAIT_SNAPSHOT, AWAIT_STAGING, BEGIN, END, GATED, JOIN, PATIENT, Params,
    REPLAYED, SEND,
};
use super::poller::DirectoryKey;
use super::{Handler, Mailbox};
use crate::backend::gpu::{Context, Enqueue, copy};
use crate::transfer::Pair;
use crate::{Buffer, DType, Deadline, Layout, Owner, View};

/// How much longer than `max_stall` a kernel waits, so that the host's watchdog comes first.
const GRACE: Duration = Duration::from_secs(2);
/// On a GPU that drives a display, the system kills a kernel after about two seconds, and the
/// context with it. There, `DISPLAY_STALL` caps `max_stall` and `DISPLAY_GRACE` replaces [`GRACE`].
const DISPLAY_STALL: Duration = Duration::from_millis(1400);
const DISPLAY_GRACE: Duration = Duration::from_millis(300);

/// What the stream waits for once it has rung.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wait {
    /// The host's answer.
    Answer,
    /// The host's copy of the call's host arrays now, and its answer at the join.
    Snapshot,
    /// Nothing now, and the host's answer at the join.
    Join,
    /// Nothing at all, as for a notification.
    Nothing,
}

/// A call as the GPU sees it. No array is empty, and all staging lies after the mailbox.
pub(crate) struct CallPlan {
    pub mailbox: Mailbox,
    /// The copies of the arguments into the staging.
    pub sends: Vec<Pair>,
    pub receives: Vec<Receive>,
    pub when: Option<Arc<View>>,
    pub wait: Wait,
    /// Whether a kernel waits for the answer. If not, the stream waits at the mailbox's gate, where
    /// the driver allows that.
    pub spin: bool,
    pub max_stall: Duration,
    /// Whether the host writes some outputs itself. A kernel that gave up on the host could not
    /// write their `on_error`, and its stream would go on to read stale values.
    pub has_host_outputs: bool,
}

/// The copy of one result, from the staging to an array on the stream's GPU.
pub(crate) struct Receive {
    pub pair: Pair,
    /// What a failed run writes: one staged element, which repeats up to 16 bytes, in the pair's
    /// shape. Without it, such a run writes nothing.
    pub on_error: Option<View>,
}

/// All that a call's kernels need. It lives until they have run, or as long as their graphs.
pub(crate) struct Doorbell {
    params: Params,
    key: DirectoryKey,
    mailbox: Mailbox,
    state: Option<Buffer>,
    /// The results that the kernel does not carry, and that go by copies.
    receives: Vec<Receive>,
    /// The arrays that the join writes or reads.
    outs: Vec<View>,
}

impl Context {
    /// Whether a stream of this GPU waits for the host, or is sure to.
    pub(crate) fn has_waiting_call(&self) -> bool {
        self.poller().has_waiting_call()
    }

    /// Whether any graph has a call, or has had one whose rings the host has yet to take.
    pub(crate) fn has_captured_call(&self) -> bool {
        self.poller().has_captured_call()
    }

    /// Whether any queued or captured work could fail the signals behind it.
    pub(crate) fn has_fallible_work(&self) -> bool {
        self.poller().has_fallible_call() || copy::has_status_words()
    }

    /// Acts on every ring so far, without asking the driver. Returns false at the deadline.
    pub(crate) fn take_rings(&self, deadline: Deadline) -> Result<bool> {
        self.poller().catch_up(deadline)
    }

    /// The longest that a stream of this GPU can wait for the answer to a call with this `spin`.
    pub(crate) fn longest_stall(&self, spin: bool) -> Duration {
        let is_timed = self.poller().has_display_watchdog && !self.poller().uses_gate(spin);
        if is_timed { DISPLAY_STALL } else { Duration::MAX }
    }
}

impl Doorbell {
    /// Queues the call, except for its join if it has one. `handler` hears of each run. `owner` is
    /// dropped once that work has ended and has let go of its arrays, or else with the graph.
    pub fn queue(
        work: &mut Enqueue,
        plan: CallPlan,
        handler: Box<dyn Handler>,
        owner: Owner,
    ) -> Result<Arc<Doorbell>> {
        let CallPlan { mailbox, mut sends, mut receives, when, wait, spin, max_stall, .. } = plan;
        let (context, is_captured) = (work.context(), work.is_captured());
        let (poller, mut params) = (context.poller(), Params::new(&mailbox));
        sends.iter().flat_map(Pair::views).try_for_each(|view| work.keep(view))?;
        let outs = receives.iter().flat_map(|it| it.pair.dst.controls().chain([&it.pair.dst.view]));
        let outs = outs.cloned().collect();

        let mut args = params.packer(true);
        sends.retain(|Pair { src, dst, .. }| {
            let is_plain = src.selection.is_none() && copy::is_in_reach(work, &src.view);
            !(is_plain && args.carry(&src.view, &dst.view, None))
        });
        let mut results = params.packer(false);
        receives.retain(|Receive { pair, on_error }| {
            !(pair.is_plain() && results.carry(&pair.dst.view, &pair.src.view, on_error.as_ref()))
        });
        let is_deferred = matches!(wait, Wait::Snapshot | Wait::Join);
        let is_gated = wait != Wait::Nothing && poller.uses_gate(spin);
        let is_one_launch = !is_deferred && !is_gated && sends.is_empty() && receives.is_empty();
        let state = match is_captured {
            true => Some(poller.zeroed_state(context)?),
            false if is_one_launch => None,
            false => Some(context.staging(params::STATE_BYTES, false)?),
        };
        if let Some(flag) = &when {
            (params.flag, params.flag_bytes) =
                (copy::within_reach(work, flag)?.address(), flag.nbytes() as u16);
        }
        let grace = if poller.has_display_watchdog { DISPLAY_GRACE } else { GRACE };
        params.limit_ns = (max_stall.min(context.longest_stall(true)) + grace).as_nanos() as u64;
        params.has_one_limit = poller.has_display_watchdog.into();
        params.phases = if is_captured { REPLAYED } else { 0 } | if is_gated { GATED } else { 0 };
        if plan.has_host_outputs && !poller.has_display_watchdog {
            params.phases |= PATIENT;
        }
        params.state = state.as_ref().map_or(0, Buffer::address);
        (params.board, params.serials) = (poller.board.address, poller.serials.address);
        let key = poller.register(mailbox.clone(), handler, is_captured)?;
        params.key = key.number;

        let doorbell = Arc::new(Doorbell { params, key, mailbox, state, receives, outs });
        let sent = doorbell.keeping(work, owner, |work| doorbell.send(work, &sends, wait));
        if is_captured {
            doorbell.mailbox.set_never_joined(is_deferred || sent.is_err());
        }
        sent.map(|()| doorbell)
    }

    /// Queues the wait for the answer and the writing of the outputs. `work` must come after the
    /// rest of the call, and in the same capture if there is one. `owner` is as for
    /// [`Doorbell::queue`].
    pub fn join(self: &Arc<Self>, work: &mut Enqueue, owner: Owner) -> Result<()> {
        self.keeping(work, owner, |work| self.receive(work, JOIN))?;
        if work.is_captured() {
            self.mailbox.set_never_joined(false);
        }
        Ok(())
    }

    /// Keeps the call alive for what `launch` queues, even if it fails half way.
    fn keeping(
        self: &Arc<Self>,
        work: &mut Enqueue,
        owner: Owner,
        launch: impl FnOnce(&mut Enqueue) -> Result<()>,
    ) -> Result<()> {
        let doorbell = self.clone();
        self.outs.iter().try_for_each(|view| work.keep(view))?;
        if work.is_captured() {
            work.tie_to_graph(Box::new((doorbell, owner)))?;
            return launch(work);
        }
        let launched = launch(work);
        work.on_completion(move |outcome| {
            doorbell.key.complete(outcome);
            drop((doorbell, owner));
        });
        launched
    }

    /// Queues the copies of the arguments and the ring, and then whatever `wait` asks for now.
    fn send(&self, work: &mut Enqueue, sends: &[Pair], wait: Wait) -> Result<()> {
        let awaits_staging = wait == Wait::Nothing && work.is_captured();
        let mut phases = if awaits_staging { BEGIN | AWAIT_STAGING } else { BEGIN };
        if !sends.is_empty() {
            self.launch(work, std::mem::take(&mut phases))?;
            let is_certain = |pair: &&Pair| self.never_skips(pair) || pair.src.view.is_host();
            let (certain, rest): (Vec<_>, Vec<_>) = sends.iter().partition(is_certain);
            certain.iter().try_for_each(|pair| copy::copy(work, &pair.src.view, &pair.dst.view))?;
            self.copy_if(work, params::RUNS, rest.into_iter().cloned().collect())?;
        }
        match wait {
            Wait::Answer => self.receive(work, phases | SEND),
            Wait::Snapshot => self.launch(work, phases | SEND | AWAIT_SNAPSHOT),
            Wait::Join => self.launch(work, phases | SEND),
            Wait::Nothing => self.launch(work, phases | SEND | END),
        }
    }

    /// Queues `phases`, then the wait for the answer and the writing of the outputs.
    fn receive(&self, work: &mut Enqueue, mut phases: u32) -> Result<()> {
        if self.params.phases & GATED != 0 {
            self.launch(work, std::mem::take(&mut phases))?;
            let (driver, stream) = (work.context().driver(), work.stream().raw());
            // SAFETY: the gate is in the mailbox, which is pinned and is kept as for the launches.
            unsafe { driver.wait_until_zero(stream, self.mailbox.gate())? };
        }
        if self.receives.is_empty() {
            return self.launch(work, phases | AWAIT_ANSWER | END);
        }
        self.launch(work, phases | AWAIT_ANSWER)?;
        let (mut results, mut fills) = (Vec::new(), Vec::new());
        for Receive { pair, on_error } in &self.receives {
            // A copy engine is faster than a kernel, but takes no condition. It can be used where a
            // failed run overwrites what it brought with `on_error`.
            match self.never_skips(pair) && on_error.is_some() {
                true => copy::copy(work, &pair.src.view, &pair.dst.view)?,
                false => results.push(pair.clone()),
            }
            fills.extend(
                on_error.clone().map(|it| Pair { src: pair.dst.counterpart(it), ..pair.clone() }),
            );
        }
        self.copy_if(work, params::SUCCEEDED, results)?;
        self.copy_if(work, params::FAILED, fills)?;
        if work.is_captured() { self.launch(work, END) } else { Ok(()) }
    }

    /// Whether every run copies all of `pair`: the call has no `when`, and the pair no selection.
    fn never_skips(&self, pair: &Pair) -> bool {
        pair.is_plain() && self.params.flag_bytes == 0
    }

    /// Queues copies that happen only if the state's field at the offset `condition` is set. They do
    /// not report a bad index or count, because the host checks those too.
    fn copy_if(&self, work: &mut Enqueue, condition: usize, pairs: Vec<Pair>) -> Result<()> {
        let state = self.state.clone().expect("a call with copies has a state");
        let condition =
            View::new(state, condition, Layout::dense(&[], 4)?, DType::parse("uint32")?)?;
        copy::queue_unchecked(work, &pairs, &condition)
    }

    fn launch(&self, work: &Enqueue, phases: u32) -> Result<()> {
        let mut params = self.params;
        params.phases |= phases;
        let is_whole_replay =
            params.phases & !PATIENT == REPLAYED | BEGIN | SEND | AWAIT_ANSWER | END;
        let name = if is_whole_replay { "hostline_doorbell_replay" } else { "hostline_doorbell" };
        let kernel = work.context().kernel(name)?;
        // SAFETY: this is the kernel's argument type, and all that it points to is kept.
        unsafe { work.launch(kernel, [1; 3], [params.threads(), 1, 1], &params) }
    }
}
