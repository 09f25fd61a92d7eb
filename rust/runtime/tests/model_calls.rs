//! Checks every interleaving of the code that orders calls, with loom's primitives under it.
//! The GPU's side is played by threads that do what `doorbell.cu` does.

#![allow(dead_code, unused_imports, reason = "the included files have more than the models use")]

#[path = "../src/backend/gpu/doorbell/board.rs"]
mod board;
#[path = "model/plain.rs"]
mod plain;
#[path = "../src/calls/race.rs"]
mod race;
#[path = "model/threads.rs"]
mod threads;

use board::{Board, Directory, Ring, Status};
use loom::sync::{Arc, Condvar};
use loom::thread;
use plain::Plain;
use race::{Leaving, Race, Stage, User};
use threads::sync::{AtomicU64, Mutex, Ordering, lock};

fn spawn<T: Send + Sync + 'static, R: Send + 'static>(
    shared: &Arc<T>,
    body: impl FnOnce(&T) -> R + Send + 'static,
) -> thread::JoinHandle<R> {
    let shared = shared.clone();
    thread::spawn(move || body(&shared))
}

/// One run, with the steps that `RunState` takes around each transition.
struct Run {
    race: Race<(), ()>,
    result: Plain,
    mailbox: AtomicU64,
    releases: AtomicU64,
    ends: AtomicU64,
}

impl Run {
    fn new(waiter: Option<()>) -> Arc<Run> {
        let (result, mailbox, releases, ends) = Default::default();
        Arc::new(Run { race: Race::new(waiter, ()), result, mailbox, releases, ends })
    }

    fn release(&self, succeeded: bool) {
        self.releases.fetch_add(1, Ordering::Relaxed);
        board::reply(&self.mailbox, 0, if succeeded { Status::Succeeded } else { Status::Failed });
    }

    fn settle(&self, succeeded: bool, winner: Option<User>) {
        self.result.set(1 + u64::from(succeeded));
        self.race.settle(succeeded, winner).inspect(|()| self.release(succeeded));
    }

    fn end(&self, holds: Option<()>) {
        holds.inspect(|()| _ = self.ends.fetch_add(1, Ordering::Relaxed));
    }

    fn answer(&self, user: User) -> bool {
        self.race.claim().inspect(|_| self.settle(true, Some(user))).is_some()
    }

    fn leave(&self, user: User, fails: bool) {
        match self.race.leave(user, fails) {
            Leaving::Claimed => {
                self.settle(false, None);
                self.end(self.race.end());
            }
            Leaving::Release(waiter, holds) => {
                waiter.inspect(|((), succeeded)| self.release(*succeeded));
                self.end(holds);
            }
        }
    }

    fn time_out(&self) -> bool {
        let has_won = self.race.claim().is_some();
        if has_won {
            self.settle(false, None);
            self.end(self.race.end());
        }
        has_won
    }

    /// What a stream that has been released reads must be the winner's result.
    fn check_reply(&self) {
        let reply = self.mailbox.load(Ordering::Acquire);
        if reply != 0 {
            assert_eq!(self.result.get(), 1 + u64::from(reply == 4 + Status::Succeeded as u64));
        }
    }

    fn check_ended_once(&self) {
        self.check_reply();
        let counts = [&self.releases, &self.ends].map(|count| count.load(Ordering::Relaxed));
        assert_eq!(counts, [1, 1]);
    }
}

#[test]
fn answer_against_timeout_and_join() {
    loom::model(|| {
        let run = Run::new(None);
        let worker = spawn(&run, |run| {
            let has_won = run.race.enter(Stage::Running) && run.answer(User::Function);
            run.leave(User::Function, false);
            has_won
        });
        let watchdog = spawn(&run, Run::time_out);
        run.race.attach(()).inspect(|((), succeeded)| run.release(*succeeded));
        run.check_reply();
        assert_ne!(worker.join().unwrap(), watchdog.join().unwrap());
        run.check_ended_once();
    });
}

#[test]
fn a_pending_against_its_function_and_the_timeout() {
    for (answers, function_fails) in [(true, false), (true, true), (false, false), (false, true)] {
        loom::model(move || {
            let run = Run::new(Some(()));
            assert!(run.race.enter(Stage::Running));
            run.race.defer();
            let pending = spawn(&run, move |run| {
                _ = answers && run.answer(User::Pending);
                run.leave(User::Pending, false);
            });
            let watchdog = spawn(&run, Run::time_out);
            // Only a failure may release the stream while the function still runs.
            assert_ne!(run.mailbox.load(Ordering::Acquire), 4 + Status::Succeeded as u64);
            run.leave(User::Function, function_fails);
            pending.join().unwrap();
            watchdog.join().unwrap();
            run.check_ended_once();
        });
    }
}

#[test]
fn a_late_reply_never_hides_a_newer_one() {
    loom::model(|| {
        let mailbox = Arc::new(AtomicU64::new(0));
        let late = spawn(&mailbox, |mailbox| board::reply(mailbox, 0, Status::Succeeded));
        board::reply(&mailbox, 1, Status::Failed);
        late.join().unwrap();
        assert_eq!(mailbox.load(Ordering::Acquire), 2 << 2 | Status::Failed as u64);
    });
}

/// A board of two slots. An entry counts its rings, and names its argument.
struct Gpu {
    slots: [AtomicU64; 2],
    taken: AtomicU64,
    arguments: [Plain; 2],
    directory: Mutex<Directory<(usize, u32)>>,
    has_entries: Condvar,
}

impl Gpu {
    fn new() -> Arc<Gpu> {
        let (slots, taken, arguments, has_entries) = Default::default();
        Arc::new(Gpu {
            slots,
            taken,
            arguments,
            directory: Mutex::new(Directory::new()),
            has_entries,
        })
    }

    fn board(&self) -> Board<'_> {
        Board { slots: &self.slots, taken: &self.taken }
    }

    fn register(&self, argument: usize) -> u32 {
        lock(&self.directory).add((argument, 0), &self.has_entries)
    }

    fn ring(&self, serial: u64, key: u32, argument: usize) {
        while serial - self.taken.load(Ordering::Acquire) >= 2 {
            thread::yield_now();
        }
        self.arguments[argument].set(7);
        self.slots[serial as usize % 2]
            .store(u64::from(key) << 32 | (serial + 1), Ordering::Release);
    }

    /// Returns the rings that each removed entry had.
    fn serve(&self) -> Vec<u32> {
        let mut directory = lock(&self.directory);
        directory.take_rings(self.board(), |(argument, rings), ring| {
            assert_eq!((self.arguments[*argument].get(), ring), (7, Ring::Arrived(0)));
            *rings += 1;
        });
        std::iter::from_fn(|| directory.remove_retired(self.board())).map(|entry| entry.1).collect()
    }
}

#[test]
fn replay_against_close() {
    loom::model(|| {
        let gpu = Gpu::new();
        let (slow, closed) = (gpu.register(0), gpu.register(1));
        // Another stream has the earlier serial, and may write it later.
        let other = spawn(&gpu, move |gpu| gpu.ring(0, slow, 0));
        let poller = spawn(&gpu, Gpu::serve);
        gpu.ring(1, closed, 1);
        lock(&gpu.directory).retire(gpu.board(), closed);
        let mut removed = gpu.serve();
        other.join().unwrap();
        removed.extend(poller.join().unwrap());
        removed.extend(gpu.serve());
        assert_eq!(removed, [1]);
    });
}

#[test]
fn park_against_ring() {
    loom::model(|| {
        let gpu = Gpu::new();
        let standby = spawn(&gpu, |gpu| {
            while gpu.board().taken() == 0 {
                drop(Directory::park(lock(&gpu.directory), |it| it, &gpu.has_entries));
                gpu.serve();
                thread::yield_now();
            }
        });
        gpu.ring(0, gpu.register(0), 0);
        standby.join().unwrap();
    });
}

#[test]
fn staging_is_refilled_only_after_its_ring_is_taken() {
    loom::model(|| {
        let gpu = Gpu::new();
        let keys = [gpu.register(0), gpu.register(1)];
        let kernels = spawn(&gpu, move |gpu| {
            (0..3).for_each(|serial| gpu.ring(serial as u64, keys[serial % 2], serial % 2));
        });
        while gpu.board().taken() < 3 {
            gpu.serve();
            thread::yield_now();
        }
        kernels.join().unwrap();
        assert_eq!(lock(&gpu.directory).get(keys[0]), Some(&mut (0, 2)));
    });
}
