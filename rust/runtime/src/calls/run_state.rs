//! One run of a call, from the moment its stream reaches it until all who wait for it go on.
//!
//! # Stages
//!
//! | Stage | Meaning | Next, and who moves it there |
//! |---|---|---|
//! | `Queued` | The arrays are read, and the function waits for its turn | `AwaitingGil` or `Running`: a worker |
//! | `AwaitingGil` | A worker waits for the GIL | `Running`: that worker |
//! | `Running` | The function runs, or the worker copies a GPU's arguments for it | `AwaitingGil`: the worker, after that copy. `Pending`: the worker, if the function has deferred |
//! | `Pending` | The function has returned, and a [`super::Pending`] will answer | |
//! | `Claimed` | One thread has won, and alone writes the outputs | `Settled`: that thread |
//! | `Settled` | The outcome is known, and the task has been told | |
//!
//! From the first four stages, any of these can claim the run: the function or its `Pending` with
//! an answer, the watchdog at `max_stall`, or the poller when a GPU has given up.
//!
//! # Two moments
//!
//! 1. The run **settles**. Its outputs are written, and the [`Waiter`] is released.
//! 2. The run **ends**. Its [`Holds`] are dropped, which lets `Task::result` and `synchronize` return.
//!
//! A run ends once it has settled and its users (the function, and its `Pending` if it has one) have
//! let go of the arrays. A run that is *abandoned*, as by a timeout, ends at once. Its users are then
//! *late*: their arrays stay valid, and their answers are discarded.
//!
//! # Locks
//!
//! A thread takes them only in this order, and runs no code of the user's under any of them.
//!
//! | Order | Lock | Guards |
//! |---|---|---|
//! | 1 | A GPU's poller | The order of the rings |
//! | 2 | `Site::args`, `Site::late` | The call's arguments; its late runs |
//! | 3 | `RunState::race` | The stage, the waiter and the holds |
//! | 4 | `TaskState::inner` | The function, the fed values and the failure |
//! | 5 | The watchdog, the queues, the timelines and the failures | Each its own state |

use std::sync::{Arc, OnceLock, Weak};

use super::arrays::{Args, Outputs};
use super::probe::Probe;
use super::race::{Leaving, Race, Stage, User};
use super::reason::Reason;
use super::site::Site;
use super::state::{End, TaskState};
use super::{Mode, Run, starvation};
use crate::backend::gpu::Mailbox;
use crate::threads::process::{generation, is_exiting};
use crate::threads::queue::Turn;
use crate::threads::streams::{CallTicket, StreamState};
use crate::threads::timeline::Ticket;
use crate::threads::watchdog::{Alarm, Expire, Subject};
use crate::{Deadline, Owner, View};

/// A stream that waits for a run to settle.
pub(super) enum Waiter {
    /// Dropping the turn releases it.
    Cpu(#[allow(dead_code, reason = "it is only dropped")] Turn),
    Gpu(Mailbox),
}

/// The tickets by which others wait for a run that may outlast its place in the stream. They are
/// dropped in this order, so the exit and `synchronize` find the task done.
#[derive(Default)]
pub(super) struct Tickets {
    task: Option<Ticket>,
    /// Set when the stream passes the function.
    background: Option<Ticket>,
    _call: Option<CallTicket>,
}

impl Tickets {
    pub fn new(task: &TaskState, call: &CallTicket) -> Tickets {
        Tickets { task: task.ticket(End::Run), background: None, _call: Some(call.clone()) }
    }
}

/// All that waits for a run to end. The fields may be dropped in any order.
#[derive(Default)]
pub(super) struct Holds {
    /// Set while `max_stall` counts.
    alarm: Option<Alarm>,
    /// Limits a function in the background, which no stream waits for, while the exit waits for it.
    exit_alarm: Option<Alarm>,
    is_deferred: bool,
    /// A blocking call's turn in a stream of the CPU device.
    _stream_turn: Option<Turn>,
    /// The function's turn in the stream's background, until the function returns.
    background_turn: Option<Turn>,
    tickets: Tickets,
    /// The bytes that a notification has added to its stream's backlog.
    backlog_bytes: Option<usize>,
    on_end: Option<OnEnd>,
}

type OnEnd = Box<dyn FnOnce(bool) + Send>;

/// The part of a run that the stream, the watchdog and the function's [`Run`] share.
pub(crate) struct RunState {
    this: Weak<RunState>,
    pub(super) site: Arc<Site>,
    pub stream: Arc<StreamState>,
    pub index: u64,
    pub(super) race: Race<Waiter, Holds>,
    /// Set when the stream reaches the call, unless it is skipped.
    outputs: OnceLock<Outputs>,
    probe: Option<Box<Probe>>,
    generation: u32,
}

/// What a stream does when it reaches a call.
impl RunState {
    /// Makes the state of one run. A blocking call of the CPU device needs no `tickets`, since its
    /// stream's `turn` keeps everyone waiting.
    pub(super) fn new(
        site: Arc<Site>,
        stream: Arc<StreamState>,
        index: u64,
        tickets: Tickets,
        turn: Option<Turn>,
    ) -> Arc<RunState> {
        let holds = Holds { _stream_turn: turn, tickets, ..Holds::default() };
        let (probe, race) = (Probe::new(&site, &stream), Race::new(None, holds));
        let (outputs, generation) = (OnceLock::new(), generation());
        Arc::new_cyclic(|this| {
            let this = this.clone();
            RunState { this, site, stream, index, race, outputs, probe, generation }
        })
    }

    fn share(&self) -> Arc<RunState> {
        self.this.upgrade().expect("the caller holds the state")
    }

    /// Reads the `when` flag, the arrays and the values from `Task::feed`. Returns `None` if the
    /// run ends here, because it is skipped or has failed.
    #[inline]
    pub(super) fn begin(&self) -> Option<Run> {
        let (site, mut args) = (&self.site, Args::default());
        let values = site.task.take_values(self.index, site.on_gpu);
        let runs = site.is_skipped().and_then(|is_skipped| {
            if !is_skipped {
                let (outputs, outcome) = Outputs::read(site);
                _ = self.outputs.set(outputs);
                args.read(site).and(outcome)?;
                self.probe(|probe| probe.count(args.views.iter().chain(&self.outputs().views)));
            }
            Ok(!is_skipped)
        });
        site.end_args();
        let outcome = match runs {
            Ok(true) if !site.has_late_run() => return Some(Run::new(self.share(), args, values)),
            // A late function may still write the staging that this run would use.
            Ok(true) => Err(self.starved().unwrap_or(Reason::StillRunning)),
            Ok(false) => Ok(None),
            Err(error) => Err(Reason::Raised(error)),
        };
        drop((args, values));
        self.abandon(|_| outcome);
        None
    }

    /// Ends the run of an eager call that a GPU has skipped.
    pub(super) fn skip(&self) {
        self.site.end_args();
        self.abandon(|_| Ok(None));
    }

    /// Starts the run of a blocking call, whose stream now waits. The caller must execute the
    /// returned [`Run`] on a worker. Returns `None` if the run is over, or has been queued behind
    /// the stream's earlier functions.
    #[must_use]
    #[inline]
    pub(super) fn start_blocking(&self) -> Option<Run> {
        let is_behind =
            !self.site.task.is_internal && !self.stream.background().timeline().is_idle();
        let run = self.begin()?;
        self.start_stall();
        if is_behind {
            self.take_turn(run);
            return None;
        }
        Some(run)
    }

    /// Starts the run of a `join=False` call. The stream may go on when this returns.
    pub(super) fn start_unjoined(&self) {
        let Some(run) = self.begin() else { return };
        if let Some(reason) = self.starved() {
            self.fail(reason);
        } else {
            self.enter_background(None);
            self.take_turn(run);
        }
    }

    /// Starts the run of a notification. If `waits` is set, the stream waits until the arguments
    /// are copied and the backlog has room. The function is queued either way, since a GPU may
    /// already be past this notification and ring for later ones.
    pub(super) fn start_notification(&self, waiter: Waiter, waits: bool) {
        self.attach(waiter);
        let Some(run) = self.begin() else { return };
        let on_room = || {
            let state = self.share();
            Box::new(move || state.let_stream_pass()) as _
        };
        let nbytes = run.args().iter().map(View::nbytes).sum();
        let has_room = self.stream.add_to_backlog(nbytes, on_room);
        if !self.enter_background(Some(nbytes)) {
            self.stream.remove_from_backlog(nbytes);
        }
        self.take_turn(run);
        if has_room || !waits { self.let_stream_pass() } else { self.start_stall() }
    }

    /// Runs a blocking call on this thread, in no stream. If its function defers, this waits.
    pub(super) fn run_here(&self) -> anyhow::Result<()> {
        if let Some(run) = self.begin() {
            run.execute();
        }
        let end = self.race.hold(|holds, _| holds.tickets.task.insert(Ticket::alone()).timepoint());
        end.map_or(Ok(()), |end| end.wait(Deadline::NEVER).map(drop))
    }

    /// Has `waiter` released once the run is settled and its host outputs are filled.
    pub(super) fn attach(&self, waiter: Waiter) {
        self.release(self.race.attach(waiter));
    }

    /// Starts counting `max_stall`, if the stream is waiting.
    pub(super) fn start_stall(&self) {
        let is_blocking = self.site.options.mode == Mode::Blocking;
        if self.set_alarm(|_, has_waiter| has_waiter || is_blocking) {
            self.probe(|probe| probe.stall_began());
            self.starved().map(|reason| self.fail(reason));
        }
    }

    /// Sets the alarm if `is_needed` says so under the lock, and returns whether it did.
    fn set_alarm(&self, is_needed: impl FnOnce(&mut Holds, bool) -> bool) -> bool {
        let set = self.race.hold(|holds, has_waiter| {
            is_needed(holds, has_waiter).then(|| {
                let alarm = Alarm::after(self.site.max_stall(), self.this.clone());
                alarm.map(|alarm| holds.alarm = Some(alarm))
            })
        });
        let Some(set) = set.flatten() else { return false };
        // An alarm may come too late for an exit that has already rung them all.
        let reason = set.err().map(Reason::Raised).or(is_exiting().then_some(Reason::Exiting));
        reason.map(|reason| self.fail(reason));
        true
    }

    /// Counts the run in its stream's background until its end. Returns false if it has ended.
    fn enter_background(&self, backlog_bytes: Option<usize>) -> bool {
        let ticket = self.stream.background_ticket(self.site.on_gpu && self.site.task.is_captured);
        let hold = |holds: &mut Holds, _| {
            holds.tickets.background = Some(ticket);
            holds.backlog_bytes = backlog_bytes;
        };
        self.race.hold(hold).is_some()
    }

    /// Queues the function behind the earlier ones that the stream has not waited for.
    fn take_turn(&self, run: Run) {
        let state = self.share();
        self.stream.background().push(move |turn| {
            // The run holds the turn, so that a timeout passes it on to the next function.
            let exit_alarm = Alarm::at_exit(state.site.max_stall(), state.this.clone()).ok();
            state.race.hold(|holds, _| {
                (holds.background_turn, holds.exit_alarm) = (Some(turn), exit_alarm);
            });
            drop(state);
            run.execute();
        });
    }

    /// Lets the stream go on past a notification that has room.
    fn let_stream_pass(&self) {
        if let Some(waiter) = self.race.detach() {
            self.release(Some((waiter, true)));
            self.probe(|probe| probe.stall_ended());
        }
        self.race.hold(|holds, _| holds.alarm.take_if(|_| !holds.is_deferred));
    }

    /// Returns a reason to fail at once if this call needs the GIL, an earlier call has timed out
    /// waiting for it, and no thread has had it since.
    fn starved(&self) -> Option<Reason> {
        self.site.task.needs_gil.then(starvation::current).flatten()
    }
}

/// What the function's [`Run`] does.
impl RunState {
    pub(super) fn outputs(&self) -> &Outputs {
        self.outputs.get().expect("a Run is made only after the outputs are read")
    }

    /// A forked child must not touch the locks or the outputs of its parent's runs.
    pub(super) fn is_inherited(&self) -> bool {
        self.generation != generation()
    }

    pub(super) fn probe(&self, stamp: impl FnOnce(&Probe)) {
        if let Some(probe) = &self.probe {
            stamp(probe);
        }
    }

    /// Notes a `Pending`. Nothing guarantees that it is ever answered, so it needs an alarm even if
    /// no stream waits.
    pub(super) fn defer(&self) {
        self.race.defer();
        self.set_alarm(|holds, _| {
            holds.is_deferred = true;
            holds.alarm.is_none()
        });
    }

    pub(super) fn on_end(&self, then: OnEnd) {
        let mut then = Some(then);
        self.race
            .hold(|holds, _| std::mem::swap(&mut holds.on_end, &mut then))
            .unwrap_or_else(|| then.take().map_or((), |then| then(true)));
    }

    /// Notes that `user` has let go of the arrays, perhaps because of a `failure`.
    pub(super) fn leave(self: Arc<Self>, user: User, failure: Option<Reason>) {
        let (mut holds, is_abandoned) = match self.race.leave(user, failure.is_some()) {
            Leaving::Claimed => {
                self.note_if_late();
                self.settle(Err(failure.unwrap_or(Reason::Unanswered)), None);
                (self.race.end(), true)
            }
            Leaving::Release(waiter, holds) => {
                // A function can fail after it, or its `Pending`, has answered.
                if let Some(reason @ Reason::Raised(_)) = failure
                    && self.race.stage() != (Stage::Settled { succeeded: false })
                {
                    self.site.task.add_failure(self.index, reason);
                }
                self.release(waiter);
                (holds, false)
            }
        };
        match &mut holds {
            Some(holds) => self.end(holds, is_abandoned),
            // The stream's next function need not wait for a `Pending`.
            None if user == User::Function => {
                drop(self.race.hold(|holds, _| holds.background_turn.take()))
            }
            None => {}
        }
        // The state holds the outputs, so it is dropped before `holds`, whose drop wakes the
        // waiters.
        drop((self, holds));
    }
}

/// The outcome and the end.
impl RunState {
    /// Fails and ends the run from outside its function. Returns false if it was already decided.
    pub(super) fn fail(&self, reason: Reason) -> bool {
        self.abandon(|_| Err(reason))
    }

    fn abandon(&self, outcome: impl FnOnce(Stage) -> Outcome) -> bool {
        let Some(stage) = self.race.claim() else { return false };
        if stage != Stage::Queued {
            self.note_if_late();
        }
        self.settle(outcome(stage), None);
        self.end_now(true);
        true
    }

    /// Whether a user can still write the staging, or run the function a second time at once.
    pub(super) fn is_in_use(&self) -> bool {
        let writes_later = self.site.options.in_place && !self.site.outs.is_empty();
        self.race.is_used_by(User::Function) || writes_later && self.race.is_used_by(User::Pending)
    }

    fn note_if_late(&self) {
        if self.is_in_use() {
            self.site.add_late_run(self.this.clone());
        }
    }

    /// Writes the outputs, tells the task the outcome, and releases the stream. Only the thread
    /// that has claimed the run may call this. The task is told first, so that whoever waits for
    /// the stream finds the failure.
    pub(super) fn settle(&self, mut outcome: Outcome, winner: Option<User>) {
        let (site, outputs) = (&self.site, self.outputs.get());
        let finish = |staged, succeeded| Outputs::finish(outputs, site, staged, succeeded);
        let mut finished = if site.on_gpu { finish(true, outcome.is_ok()) } else { Ok(()) };
        if site.options.mode == Mode::Blocking {
            finished = finish(false, outcome.is_ok() && finished.is_ok()).and(finished);
        }
        if let Err(error) = finished {
            outcome = outcome.and(Err(Reason::Raised(error)));
        }
        let succeeded = outcome.is_ok();
        if outputs.is_some() {
            self.probe(|probe| probe.finish(site, self.index, outcome.as_ref().err()));
        }
        site.task.settle(self.index, outcome);
        // A GPU goes on at the answer, before the function has let go of its arguments.
        if site.on_gpu && site.options.mode == Mode::Blocking && !site.task.is_captured {
            self.enter_background(None);
        }
        self.release(self.race.settle(succeeded, winner).map(|waiter| (waiter, succeeded)));
    }

    /// Lets a stream go on with the verdict. A join's host outputs are written only now.
    fn release(&self, waiter: Option<(Waiter, bool)>) {
        let (site, Some((waiter, succeeded))) = (&self.site, waiter) else { return };
        if site.options.mode == Mode::JoinLater
            && let Err(error) = Outputs::finish(self.outputs.get(), site, false, succeeded)
        {
            site.task.add_failure(self.index, Reason::Raised(error));
        }
        if let Waiter::Gpu(mailbox) = waiter {
            mailbox.answer(self.index, succeeded);
        }
    }

    /// Ends a settled run without waiting for its users.
    fn end_now(&self, is_abandoned: bool) {
        if let Some(mut holds) = self.race.end() {
            self.end(&mut holds, is_abandoned);
        }
    }

    /// Does what must come before `holds` are dropped.
    fn end(&self, holds: &mut Holds, is_abandoned: bool) {
        if !self.site.task.is_captured {
            self.site.task.close();
        }
        if let Some(then) = holds.on_end.take() {
            then(is_abandoned);
        }
        if let Some(nbytes) = holds.backlog_bytes {
            self.stream.remove_from_backlog(nbytes);
        }
    }
}

/// On success, the value of the task.
pub(super) type Outcome = Result<Option<Owner>, Reason>;

impl Expire for RunState {
    fn subject(&self) -> Option<Subject> {
        match self.site.task.is_internal {
            true => Some(Subject::WaitForSignal),
            false => Some(Subject::Function),
        }
    }

    fn expire(&self) {
        // A notification may have found room just as its alarm rang.
        let is_due = |holds: &mut Holds, _| {
            holds.alarm.is_some() || holds.exit_alarm.as_ref().is_some_and(Alarm::has_rung)
        };
        if self.race.hold(is_due) != Some(true) {
            return;
        }
        let (waited, task) = (self.site.max_stall(), &self.site.task);
        let is_abandoned = self.abandon(|stage| {
            Err(match stage {
                _ if is_exiting() => Reason::Exiting,
                _ if task.is_internal => Reason::NoSignal(waited),
                Stage::Pending => Reason::StillPending(waited),
                Stage::Running => Reason::Slow { waited, had_gil: task.needs_gil },
                Stage::AwaitingGil => {
                    starvation::begin(waited).unwrap_or(Reason::Starved(waited, None))
                }
                _ => (task.needs_gil.then(|| starvation::begin(waited)).flatten())
                    .unwrap_or(Reason::NoTurn(waited)),
            })
        });
        // The run was answered in time, but a user has not let go of it.
        if !is_abandoned && let Stage::Settled { succeeded } = self.race.stage() {
            self.note_if_late();
            self.release(self.race.detach().map(|waiter| (waiter, succeeded)));
            self.end_now(false);
        }
    }
}
