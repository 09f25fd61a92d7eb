//! What a fork and the exit do to hostline's state.
//!
//! A forked child has only the thread that forked, and any lock may have been held by a thread that
//! it lacks. So state with locks or threads is a [`PerProcess`], which the child makes anew, and an
//! object that the child inherits compares its [`generation`] before it takes a lock.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use crate::{callback, lock, pool, push_weak};

/// Registers three fork handlers, as `pthread_atfork` takes them, when the library is loaded.
/// Registering at first use could be too late, since a fork that is already under way on another
/// thread skips a new handler.
///
/// A C++ constructor can use hostline before that has happened, so the macro's own line registers
/// the handlers too if they are missing. Threads that race there may register them twice.
///
/// # Safety
/// The caller's `unsafe` block vouches for the handlers.
#[macro_export]
macro_rules! watch_forks {
    ($before:expr, $in_parent:expr, $in_child:expr) => {{
        #[inline]
        unsafe extern "C" fn register() {
            static IS_DONE: std::sync::atomic::AtomicBool =
                std::sync::atomic::AtomicBool::new(false);
            let [before, in_parent, in_child]: [Option<unsafe extern "C" fn()>; 3] =
                [$before, $in_parent, $in_child];
            // SAFETY: the macro's caller vouches for the handlers.
            let register = || _ = unsafe { libc::pthread_atfork(before, in_parent, in_child) };
            $crate::process::at_least_once(&IS_DONE, register);
        }
        #[used]
        #[unsafe(link_section = ".init_array")]
        static AT_LOAD: unsafe extern "C" fn() = register;
        register()
    }};
}

static FORKS: AtomicU32 = AtomicU32::new(0);

/// A number that is higher in a forked child than in its parent.
pub fn generation() -> u32 {
    extern "C" fn count_fork() {
        FORKS.fetch_add(1, Ordering::Relaxed);
        // If a function has forked, its thread is now a main thread that no stream waits for.
        pool::IS_WORKER.set(false);
        callback::CURRENT.set(None);
    }
    // SAFETY: the handler only touches an atomic and plain thread-locals, as a forked child may.
    unsafe { watch_forks!(None, None, Some(count_fork)) };
    FORKS.load(Ordering::Relaxed)
}

/// As `Once::call_once`, but threads that race each call `act`. A `Once` could be in progress during a
/// fork, and the child would then wait for it for ever.
#[inline]
pub fn at_least_once(is_done: &AtomicBool, act: impl FnOnce()) {
    if !is_done.load(Ordering::Acquire) {
        act();
        is_done.store(true, Ordering::Release);
    }
}

/// As `OnceLock::get_or_init`, but threads that race each call `make`. So a fork meanwhile leaves
/// no child waiting for a thread that it does not have.
pub fn once<T>(cell: &OnceLock<T>, make: impl FnOnce() -> T) -> &T {
    cell.get().unwrap_or_else(|| {
        let value = make();
        cell.get_or_init(|| value)
    })
}

static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Whether the exit has stopped waiting for queued work. No more work may start then.
pub fn is_exiting() -> bool {
    IS_EXITING.load(Ordering::SeqCst)
}

pub fn begin_exit() {
    IS_EXITING.store(true, Ordering::SeqCst);
}

/// Holds Python or C++ objects where no garbage collector can see them. It must drop them at the exit,
/// or a script's globals would never be finalised.
pub trait LetGo: Send + Sync {
    fn let_go(self: Arc<Self>);
}

static HOLDERS: PerProcess<Mutex<Vec<Weak<dyn LetGo>>>> = PerProcess::new();

pub fn let_go_at_exit(holder: &Arc<impl LetGo + 'static>) {
    push_weak(&mut lock(HOLDERS.get()), Arc::downgrade(holder) as Weak<dyn LetGo>);
}

pub fn let_go_of_all() {
    let holders = std::mem::take(&mut *lock(HOLDERS.get()));
    holders.iter().filter_map(Weak::upgrade).for_each(LetGo::let_go);
}

/// A value that each process makes on first use. A forked child leaks its parent's value, since
/// dropping it could wait for a lock that nobody will release.
pub struct PerProcess<T> {
    current: AtomicPtr<(u32, T)>,
    owns: PhantomData<T>,
}

impl<T: Send + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        PerProcess { current: AtomicPtr::new(ptr::null_mut()), owns: PhantomData }
    }

    /// The value, if this process has made it.
    pub fn existing(&self) -> Option<&T> {
        // SAFETY: a published box is freed only when `self` is dropped.
        let (born, value) = unsafe { self.current.load(Ordering::Acquire).as_ref()? };
        (*born == FORKS.load(Ordering::Relaxed)).then_some(value)
    }

    /// Threads that race may each call `make`; one value wins.
    #[inline]
    pub fn get_or(&self, make: impl FnOnce() -> T) -> &T {
        self.existing().unwrap_or_else(|| self.publish(make))
    }

    #[cold]
    fn publish(&self, make: impl FnOnce() -> T) -> &T {
        let seen = self.current.load(Ordering::Acquire);
        if let Some(value) = self.existing() {
            return value;
        }
        let fresh = Box::into_raw(Box::new((generation(), make())));
        match self.current.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire) {
            // SAFETY: a published box is freed only when `self` is dropped.
            Ok(_) => unsafe { &(*fresh).1 },
            // SAFETY: `fresh` was never published, and the winner is as above.
            Err(winner) => unsafe {
                drop(Box::from_raw(fresh));
                &(*winner).1
            },
        }
    }

    pub fn get(&self) -> &T
    where
        T: Default,
    {
        self.get_or(T::default)
    }
}

impl<T: Send + Sync> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let current = *self.current.get_mut();
        // SAFETY: the pointer is null or came from a box, and nothing borrows `self` any more.
        unsafe {
            if current.as_ref().is_some_and(|(born, _)| *born == FORKS.load(Ordering::Relaxed)) {
                drop(Box::from_raw(current));
            }
        }
    }
}
