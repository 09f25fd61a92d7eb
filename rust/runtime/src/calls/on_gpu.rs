//! Calls on a GPU's stream: their staging, and what the host does when one rings.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use anyhow::Result;
use hostline_layout::may_share_bytes;

use super::race::Stage;
use super::reason::Reason;
use super::run_state::{RunState, Tickets, Waiter};
use super::site::{Site, Source};
use super::state::{Closer, End, TaskState};
use super::{Mode, Options, Output, Signature, hand_over};
use crate::backend::gpu::{
    CallPlan, Doorbell, Enqueue, GaveUp, Handler, Loss, Mailbox, Receive, Wait,
};
use crate::profile::Label;
use crate::threads::pool::Job;
use crate::threads::streams::{CallTicket, StreamState};
use crate::threads::timeline::Ticket;
use crate::transfer::Pair;
use crate::{Backed, Buffer, DType, Fault, Kind, Layout, Operand, Stream, View, require};

const ALIGNMENT: usize = 64;
/// An argument up to this size is sent whole, and the host selects from it. That is quicker than
/// launching another kernel to select.
const UNSELECTED_BYTES: usize = 4 << 10;
/// With more outputs than this, an index is assumed to overlap one, which saves comparing them all.
const FEW_OUTS: usize = 8;
/// The poller copies host arrays up to this size under its lock. More would hold up other streams.
const BRIEF_BYTES: usize = 256 << 10;

/// Lays out a call's staging: once to learn its size, and once more in its memory.
struct Stager<'a> {
    signature: &'a Signature,
    is_captured: bool,
    memory: Option<Buffer>,
    nbytes: usize,
    /// The staged indices and counts. Selections often share them.
    controls: HashMap<(usize, Layout, DType), View>,
    sends: Vec<Pair>,
    receives: Vec<Receive>,
    args: Vec<(Operand, Source)>,
    outs: Vec<(Output, Source)>,
}

impl<'a> Stager<'a> {
    fn lay_out(
        signature: &'a Signature,
        is_captured: bool,
        memory: Option<Buffer>,
    ) -> Result<Self> {
        let (controls, sends, receives, args, outs) = Default::default();
        let nbytes = Mailbox::NBYTES;
        let mut stager = Stager {
            signature,
            is_captured,
            memory,
            nbytes,
            controls,
            sends,
            receives,
            args,
            outs,
        };
        signature.args.iter().try_for_each(|arg| stager.add_arg(arg))?;
        signature.outs.iter().try_for_each(|out| stager.add_out(out)).map(|()| stager)
    }

    /// Reserves `room` bytes, and returns a dense array there. The first pass has no memory yet, so
    /// it returns `like` instead.
    fn place(&mut self, like: &View, shape: &[usize], room: usize) -> Result<View> {
        let offset = self.nbytes;
        self.nbytes = offset.saturating_add(room.max(1).next_multiple_of(ALIGNMENT));
        let Some(memory) = self.memory.clone() else { return Ok(like.clone()) };
        View::new(memory, offset, Layout::dense(shape, like.dtype().size())?, like.dtype())
    }

    fn send(&mut self, src: &Operand) -> Result<View> {
        let staged = self.place(&src.view, &src.shape(), src.nbytes())?;
        if self.memory.is_some() && src.nbytes() > 0 {
            self.sends.push(Pair {
                src: src.clone(),
                dst: src.counterpart(staged.clone()),
                convert: None,
            });
        }
        Ok(staged)
    }

    /// Returns the operand with *controls* that the host can read. The controls are a selection's
    /// index and count. Each is staged if it is on the GPU, or if a kernel reads it too, so that
    /// both sides see the same values.
    fn with_host_controls(&mut self, operand: &Operand) -> Result<Operand> {
        operand.map_controls(&mut |control| {
            let key = (control.address(), control.layout().clone(), control.dtype());
            if control.constant_bytes().is_some() || control.is_host() && operand.view.is_host() {
                return Ok(control.clone());
            } else if let Some(staged) = self.controls.get(&key) {
                return Ok(staged.clone());
            }
            let staged = self.send(&control.clone().into())?;
            Ok(self.controls.entry(key).or_insert(staged).clone())
        })
    }

    fn add_arg(&mut self, arg: &Operand) -> Result<()> {
        let selection = self.with_host_controls(arg)?.selection;
        let (view, source) = match &selection {
            _ if arg.view.is_host() => (arg.view.clone(), Source::Itself),
            Some(it) if arg.view.nbytes() > UNSELECTED_BYTES => {
                (self.send(arg)?, Source::Selected { extent: arg.view.shape()[it.axis] })
            }
            _ => (self.send(&arg.view.clone().into())?, Source::Staged),
        };
        self.args.push((Operand { view, selection }, source));
        Ok(())
    }

    fn add_out(&mut self, out: &Output) -> Result<()> {
        let (Output { operand, .. }, on_host) = (out, self.with_host_controls(&out.operand)?);
        if operand.view.is_host() {
            self.outs.push((Output { operand: on_host, ..out.clone() }, Source::Itself));
            return Ok(());
        }
        let shape = operand.shape();
        let staged = self.place(&operand.view, &shape, operand.nbytes())?;
        let on_error = out.error_element().map(|element| self.place_element(&staged, &element));
        let on_error = on_error.transpose()?;
        if self.memory.is_some() && operand.nbytes() > 0 {
            let chosen = if self.may_change(operand) { &on_host } else { operand };
            let mut keep =
                |view: &View| Ok(if self.is_captured { view.for_graph() } else { view.clone() });
            let dst = Operand { view: keep(&operand.view)?, ..chosen.map_controls(&mut keep)? };
            let pair = Pair { src: dst.counterpart(staged.clone()), dst, convert: None };
            self.receives.push(Receive { pair, on_error });
        }
        let extent = operand.selection.as_ref().map(|it| operand.view.shape()[it.axis]);
        let source = extent.map_or(Source::Staged, |extent| Source::Selected { extent });
        self.outs
            .push((Output { operand: Operand { view: staged, ..on_host }, ..out.clone() }, source));
        Ok(())
    }

    /// Stages an `on_error` value, and returns it broadcast to the shape of `like`. It is repeated
    /// to fill 16 bytes, which is the most that the kernel reads at once.
    fn place_element(&mut self, like: &View, element: &[u8]) -> Result<View> {
        let room = element.len().max(16);
        let first = self.place(like, &[], room)?;
        if self.memory.is_none() {
            return Ok(first);
        }
        // SAFETY: this is host memory of that size, which nobody else has yet.
        let bytes = unsafe { std::slice::from_raw_parts_mut(first.address() as *mut u8, room) };
        bytes.iter_mut().zip(element.iter().cycle()).for_each(|(byte, value)| *byte = *value);
        first.with_layout(0, like.layout().to_broadcast())
    }

    /// Whether an output's index or count can change between the host's reading it and the GPU's
    /// writing the output. If so, the kernel must use the staged copies, which are slower to reach.
    fn may_change(&self, out: &Operand) -> bool {
        let is_written = |control: &View| {
            let mut outs = self.signature.destinations();
            outs.any(|it| {
                may_share_bytes(it.address(), it.layout(), control.address(), control.layout())
            })
        };
        self.signature.options.mode == Mode::JoinLater
            || self.signature.outs.len() > FEW_OUTS
            || out.controls().any(|control| control.is_host() || is_written(control))
    }
}

/// Queues a call's kernels, and returns its join if it has one. With a `closer`, the stream is
/// being captured.
pub(super) fn queue(
    mut work: Enqueue,
    task: &Arc<TaskState>,
    closer: Option<Arc<Closer>>,
    signature: &Backed<Signature>,
) -> Result<Option<super::Join>> {
    let (stream, context, capture) = (work.stream(), work.context(), work.capture_id());
    let nbytes = Stager::lay_out(signature, task.is_captured, None)?.nbytes;
    require!(
        nbytes < 1 << 62,
        Memory,
        "call: the arrays are too large to copy to pinned memory; pass smaller ones"
    );
    let own = task.function().and_then(|function| function.staging(nbytes, Some(context)));
    let memory = own.unwrap_or_else(|| context.staging(nbytes, true))?;
    let mailbox = Mailbox::new(memory.clone());
    let Stager { sends, receives, args, outs, .. } =
        Stager::lay_out(signature, task.is_captured, Some(memory))?;

    let Options { mode, max_stall, spin, when, .. } = signature.options.clone();
    let is_users = |(operand, source): (&Operand, Source)| {
        source == Source::Itself && operand.selection.is_some()
    };
    let reads_host = args.iter().any(|(_, source)| *source == Source::Itself)
        || outs.iter().any(|(out, source)| is_users((&out.operand, *source)));
    let has_host_outputs = outs.iter().any(|(_, source)| *source == Source::Itself);
    let copied = args.iter().filter(|(arg, source)| {
        *source == Source::Itself && (mode != Mode::Blocking || arg.selection.is_some())
    });
    let copies_much = copied.map(|it| it.0.nbytes()).fold(0, usize::saturating_add) > BRIEF_BYTES;
    // A captured notification cannot check the backlog here, since it runs later. Instead, each
    // replay waits for the host's reply to the replay before it.
    let is_full = || !task.is_captured && stream.state().is_backlog_full();
    let wait = match mode {
        Mode::Blocking => Wait::Answer,
        Mode::JoinLater if reads_host => Wait::Snapshot,
        Mode::JoinLater => Wait::Join,
        Mode::Notify if reads_host || is_full() => Wait::Answer,
        Mode::Notify => Wait::Nothing,
    };
    let max_stall = Duration::from_secs_f64(max_stall).min(context.longest_stall(spin));
    let options =
        Options { when: None, max_stall: max_stall.as_secs_f64(), ..signature.options.clone() };
    let call_ticket = (!task.is_captured).then(CallTicket::default);
    let join_ticket = (mode == Mode::JoinLater).then(JoinTicket::default);
    let handler = Box::new(Responder {
        site: Arc::new(Site::new(task.clone(), closer, options, args.into(), outs.into())),
        stream: stream.state().clone(),
        mailbox: mailbox.clone(),
        is_awaited: wait == Wait::Answer || task.is_captured,
        copies_much,
        tickets: call_ticket
            .as_ref()
            .map_or_else(Tickets::default, |call| Tickets::new(task, call)),
        join_ticket: join_ticket.clone(),
        latest: None,
        awaits_join: None,
    });
    task.count_silent_runs_of(task.is_captured.then(|| mailbox.clone()));
    let plan = CallPlan { mailbox, sends, receives, when, wait, spin, max_stall, has_host_outputs };
    let label = || Label::new("doorbell", &task.name).within(task.span.as_ref());
    let queued = stream.traced(label, || {
        Doorbell::queue(&mut work, plan, handler, Box::new(task.ticket(End::Stream)))
    });
    call_ticket.into_iter().for_each(|ticket| ticket.issue(stream.state()));
    let doorbell = queued.inspect_err(|_| {
        if !task.is_captured {
            task.withdraw()
        }
    })?;
    Ok(join_ticket
        .map(|ticket| super::Join::Gpu(Join { doorbell, task: task.clone(), capture, ticket })))
}

/// Hands an eager join's ticket to the worker that writes the host outputs, so that `synchronize` on
/// the joining stream finds the arrays released. The ticket otherwise ends with the join's kernels.
type JoinTicket = Arc<OnceLock<Weak<CallTicket>>>;

/// Turns the rings of one call into runs. The poller calls it under its lock.
struct Responder {
    site: Arc<Site>,
    stream: Arc<StreamState>,
    mailbox: Mailbox,
    /// For a notification: whether a kernel waits for its reply.
    is_awaited: bool,
    /// Whether a run starts with a long copy of host arrays, which a worker then makes outside the
    /// poller's lock. The stream waits for that copy, so no later ring can overtake it.
    copies_much: bool,
    /// An eager call's tickets wait here until its one run takes them.
    tickets: Tickets,
    join_ticket: Option<JoinTicket>,
    latest: Option<Weak<RunState>>,
    /// An unjoined run whose host outputs must wait for the stream to reach the join.
    awaits_join: Option<Arc<RunState>>,
}

impl Responder {
    fn latest(&self) -> Option<Arc<RunState>> {
        self.latest.as_ref()?.upgrade()
    }

    fn next_run(&mut self, index: u64) -> Arc<RunState> {
        let (site, stream) = (self.site.clone(), self.stream.clone());
        let run = RunState::new(site, stream, index, std::mem::take(&mut self.tickets), None);
        self.latest = Some(Arc::downgrade(&run));
        run
    }

    /// Makes the one run of an eager call that never rang, so that its task can be told.
    fn silent_run(&mut self) -> Option<Arc<RunState>> {
        (self.latest.is_none() && !self.site.task.is_captured).then(|| self.next_run(0))
    }
}

impl Handler for Responder {
    fn arrived(&mut self, index: u64) -> Option<Job> {
        let (mode, earlier) = (self.site.options.mode, self.latest());
        let (run, mailbox) = (self.next_run(index), self.mailbox.clone());
        // If the last replay is still unanswered, the GPU gave up on it, and has reused its
        // staging.
        let why = || mailbox.last_lost().map_or(GaveUp::HostSilent, |(_, why)| why);
        if let Some(earlier) = earlier.filter(|_| mode != Mode::Notify)
            && !earlier.fail(Reason::GpuGaveUp(why()))
            && earlier.race.stage() == Stage::Claimed
        {
            run.fail(Reason::StillRunning);
        }
        let (is_unjoined, is_awaited) = (mode == Mode::JoinLater, self.is_awaited);
        if is_unjoined && mailbox.is_never_joined() {
            run.fail(Reason::NeverJoined);
            mailbox.confirm_never_joined(index);
            return None;
        }
        let awaits_join = is_unjoined && self.site.outs.iter().any(|it| it.1 == Source::Itself);
        self.awaits_join = awaits_join.then(|| run.clone());
        let start = move |failure: Option<Reason>| {
            if let Some(reason) = failure {
                run.site.end_args();
                run.fail(reason);
                if !awaits_join {
                    run.attach(Waiter::Gpu(mailbox.clone()));
                }
                if is_unjoined {
                    mailbox.confirm_snapshot(index);
                }
                return None;
            }
            match mode {
                Mode::Blocking => {
                    run.attach(Waiter::Gpu(mailbox));
                    return run.start_blocking().map(|run| Box::new(|| run.execute()) as Job);
                }
                Mode::Notify => run.start_notification(Waiter::Gpu(mailbox), is_awaited),
                Mode::JoinLater => {
                    run.start_unjoined();
                    if !awaits_join {
                        run.attach(Waiter::Gpu(mailbox.clone()));
                    }
                    mailbox.confirm_snapshot(index);
                }
            }
            None
        };
        if !self.copies_much {
            return start(None);
        }
        let on_worker = |failure| start(failure).map_or((), |job| job());
        Some(hand_over::limited(self.site.max_stall(), on_worker))
    }

    fn joining(&mut self) -> Option<Job> {
        let Some(run) = self.awaits_join.take() else {
            self.latest().inspect(|run| run.start_stall());
            return None;
        };
        // Attaching may write the host outputs, which can take too long for the poller's lock.
        let waiter = Waiter::Gpu(self.mailbox.clone());
        // The GPU goes on before the worker has let go of the run's arrays.
        let in_background = self.stream.background_ticket(self.site.task.is_captured);
        let call_ticket = self.join_ticket.as_ref().and_then(|it| it.get()?.upgrade());
        Some(hand_over::limited(self.site.max_stall(), move |failure| {
            failure.map(|reason| run.fail(reason));
            run.attach(waiter);
            run.start_stall();
            drop((run, in_background, call_ticket));
        }))
    }

    fn is_fallible(&self) -> bool {
        !self.site.options.has_plan
    }

    fn skipped(&mut self) {
        self.silent_run().inspect(|run| run.skip());
    }

    fn lost(&mut self, index: u64, loss: Loss) {
        let reason = || match &loss {
            Loss::GaveUp(why) => Reason::GpuGaveUp(*why),
            Loss::ContextDied(error) => Reason::Raised(
                Fault { kind: Kind::of(error), message: format!("{error:#}") }.into(),
            ),
        };
        let run = self.silent_run().or_else(|| self.latest().filter(|run| run.index == index));
        if !run.is_some_and(|run| run.fail(reason())) {
            self.site.task.add_failure(index, reason());
        }
    }
}

/// The second half of a `join=False` call on a GPU.
pub(crate) struct Join {
    doorbell: Arc<Doorbell>,
    task: Arc<TaskState>,
    capture: Option<u64>,
    ticket: JoinTicket,
}

impl Join {
    pub fn queue(&self, origin: &Stream, stream: &Stream) -> Result<()> {
        let (source, joiner) = origin.gpu().zip(stream.gpu()).expect("both are of the call's GPU");
        let (mut work, name) = (joiner.enqueue()?, &self.task.name);
        require!(
            work.capture_id() == self.capture,
            Value,
            "join: the call of {name} was {}",
            match self.capture {
                Some(_) =>
                    "captured, and this stream is not in that capture; join it inside the same \
                     capture",
                None => "queued outside this capture; join it outside the capture too",
            }
        );
        // Waiting for a stream that is being captured would draw this one into its capture.
        require!(
            source.handle() == joiner.handle()
                || self.capture.is_some()
                || !origin.is_capturing()?,
            Value,
            "join: the stream of the call of {name} is now being captured; join before or after \
             that capture"
        );
        // A parked stream must never wait for GPU work that might not have started.
        work.wait_for_stream(source)?;
        let ticket = (!self.task.is_captured).then(Ticket::alone);
        let end = ticket.as_ref().map(Ticket::timepoint);
        let call_ticket = ticket.is_some().then(CallTicket::default);
        let shared = call_ticket.clone().map(Arc::new);
        shared.iter().for_each(|shared| _ = self.ticket.set(Arc::downgrade(shared)));
        self.doorbell.join(&mut work, Box::new((ticket, shared)))?;
        call_ticket.into_iter().for_each(|ticket| ticket.issue(joiner.state()));
        end.into_iter().for_each(|end| self.task.set_end(End::Join, end));
        Ok(())
    }

    /// Whether the capture that holds the first half has ended.
    pub fn is_too_late(&self, origin: &Stream) -> bool {
        let work = origin.gpu().and_then(|stream| stream.enqueue().ok());
        work.is_none_or(|work| work.capture_id() != self.capture)
    }
}
