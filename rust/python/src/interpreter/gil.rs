//! Releasing the GIL, taking it on other threads, and dropping values that need it.
//!
//! A Python object has one of three kinds of owner:
//!
//! | Owner | Which threads | When the object is released |
//! |---|---|---|
//! | [`Object`] | One that holds the GIL | At once |
//! | [`NeedsGil`], [`Held`] | Any | Its drop adds it to a list, which [`entered`] or the reaper empties |
//! | [`PythonOwned`] | One that holds the GIL | Its drop also empties that list |

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::time::{Duration, Instant};

use hostline_runtime::threads::reaper::FOREIGN_OBJECTS;
use hostline_runtime::threads::{kept_gil, pool};
use pyo3_ffi::*;

use super::error::{restore, take_raised};
use super::exit::SleepAtExit;
use crate::Object;

/// Proof that this thread holds the GIL (on a free-threaded build, that it is attached). It comes
/// from [`guard`](crate::guard), [`with_gil`] or any [`Object`], and cannot enter [`without_gil`].
#[derive(Clone, Copy)]
pub struct Gil(PhantomData<*mut ()>);

impl Gil {
    /// # Safety
    /// This thread holds the GIL, as it does in whatever Python calls.
    #[inline]
    pub unsafe fn assume() -> Gil {
        Gil(PhantomData)
    }
}

thread_local! {
    /// Whether the thread is inside [`entered`], which will empty `GARBAGE` before it returns.
    static ENTERED: Cell<bool> = const { Cell::new(false) };
    /// Whether the thread is emptying `GARBAGE`.
    static IS_COLLECTING: Cell<bool> = const { Cell::new(false) };
    /// The thread's state while it is inside [`without_gil`].
    static SAVED: Cell<*mut PyThreadState> = const { Cell::new(ptr::null_mut()) };
    /// Whether [`keep_thread_state`] was called on this thread.
    static IS_LONG_LIVED: Cell<bool> = const { Cell::new(false) };
    /// Whether the thread's Python state is kept between one [`with_gil`] and the next.
    static KEEPS_STATE: Cell<bool> = const { Cell::new(false) };
    /// What a signal handler raised during a wait.
    static INTERRUPTION: Cell<Option<Held>> = const { Cell::new(None) };
}

/// Runs `body`, then drops every [`NeedsGil`] that is waiting.
#[inline]
pub fn entered<T>(gil: Gil, body: impl FnOnce() -> T) -> T {
    let _outermost = SleepAtExit::new();
    // A worker leaves the list to the reaper: a destructor can block, and a stream may be waiting.
    if pool::on_worker() {
        return body();
    }
    let outer = ENTERED.replace(true);
    let value = body();
    let has_garbage = || !GARBAGE.load(Relaxed).is_null() || !TAKEN.load(Relaxed).is_null();
    // A value's destructor can get here too. It leaves the rest of the list to the loop that runs
    // it, since the stack would otherwise grow with the length of the list.
    while has_garbage() && !IS_COLLECTING.replace(true) {
        collect(gil);
        IS_COLLECTING.set(false);
    }
    ENTERED.set(outer);
    value
}

/// Runs `body` without the GIL. Ctrl-C interrupts the runtime's waits in it.
///
/// Make every driver call inside this, even a query. Another thread's free can hold up the driver
/// until a stream's host function has run, and that function needs the GIL.
#[inline]
pub fn without_gil<T>(_: Gil, body: impl FnOnce() -> T + Send) -> T {
    struct Restore(*mut PyThreadState);
    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: `SAVED` holds the state that this thread gave up.
            unsafe { PyEval_RestoreThread(SAVED.replace(self.0)) }
        }
    }
    // SAFETY: the thread holds the GIL, and `Send` keeps every `Gil` and `Object` out of `body`.
    let _restore = Restore(SAVED.replace(unsafe { PyEval_SaveThread() }));
    body()
}

pub(crate) fn is_main_thread() -> bool {
    // SAFETY: neither call takes arguments or can fail.
    unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid()) }
}

/// Runs Python's signal handlers from inside [`without_gil`], and says whether one raised.
pub(crate) fn is_interrupted() -> bool {
    if SAVED.get().is_null() || !is_main_thread() {
        return false;
    }
    // SAFETY: this thread gave up the saved state, and gives it up again before it goes on.
    unsafe {
        PyEval_RestoreThread(SAVED.replace(ptr::null_mut()));
        let raised = PyErr_CheckSignals() < 0;
        if raised {
            INTERRUPTION.set(take_raised(Gil::assume()).map(Held::new));
        }
        SAVED.set(PyEval_SaveThread());
        raised
    }
}

pub(crate) fn take_interruption(gil: Gil) -> Option<Object> {
    INTERRUPTION.take().map(|held| held.into_inner(gil))
}

/// Whether the interpreter has begun to shut down.
static CLOSED: AtomicBool = AtomicBool::new(false);
/// How many threads are inside [`with_gil`].
static ATTACHED: AtomicUsize = AtomicUsize::new(0);

/// Holds the GIL on any thread, and keeps the interpreter from shutting down meanwhile.
struct Attachment(PyGILState_STATE, *mut PyThreadState);

impl Attachment {
    /// `None` once the interpreter has begun to shut down.
    fn new() -> Option<Attachment> {
        ATTACHED.fetch_add(1, SeqCst);
        if CLOSED.load(SeqCst) {
            Attachment::uncount();
            return None;
        }
        // SAFETY: `close` keeps the interpreter up while this thread is counted.
        let attachment = Attachment(unsafe { PyGILState_Ensure() }, SAVED.replace(ptr::null_mut()));
        if (pool::on_worker() || IS_LONG_LIVED.get()) && !KEEPS_STATE.replace(true) {
            // SAFETY: the thread has the GIL. With no release to match, its state is made only
            // once.
            unsafe { PyGILState_Ensure() };
        }
        Some(attachment)
    }

    fn uncount() {
        // The count is already 0 in a child that was forked meanwhile.
        _ = ATTACHED.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }

    fn run<T>(&self, body: impl FnOnce(Gil) -> T) -> T {
        // SAFETY: the GIL is held until `self` is dropped.
        let gil = unsafe { Gil::assume() };
        entered(gil, || {
            crate::interpreter::gil_holder::describe_new(gil);
            body(gil)
        })
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        SAVED.set(self.1);
        // SAFETY: this pairs with the `PyGILState_Ensure` that made the value.
        unsafe { PyGILState_Release(self.0) };
        Attachment::uncount();
    }
}

/// Runs `body` with the GIL, on any thread. `None` once the interpreter has begun to shut down,
/// when asking for the GIL would end or hang the thread.
pub fn with_gil<T>(body: impl FnOnce(Gil) -> T) -> Option<T> {
    Some(Attachment::new()?.run(body))
}

/// As [`with_gil`], for a call's function. If the next step of the worker's queue is waiting, the
/// GIL stays held for it, up to a limit.
pub fn with_gil_for_step<T>(body: impl FnOnce(Gil) -> T) -> Option<T> {
    /// Python code yields the GIL when another thread asks, but a function in C does not.
    const LONGEST_KEPT: Duration = Duration::from_millis(1);
    // The queue always releases it, so the thread's end need not.
    thread_local!(static KEPT: Cell<Option<ManuallyDrop<(Attachment, Instant)>>> = const { Cell::new(None) });
    let take = || KEPT.take().map(ManuallyDrop::into_inner);
    let (may_keep, kept) = (kept_gil::take_permission(), take().filter(|_| !CLOSED.load(SeqCst)));
    if !may_keep {
        return Some(kept.map(|kept| kept.0).or_else(Attachment::new)?.run(body));
    }
    let kept = kept.or_else(|| Some((Attachment::new()?, Instant::now())))?;
    let value = kept.0.run(body);
    if kept.1.elapsed() < LONGEST_KEPT {
        KEPT.set(Some(ManuallyDrop::new(kept)));
        kept_gil::keep(|| drop(KEPT.take().map(ManuallyDrop::into_inner)));
    }
    Some(value)
}

/// Frees the Python state that this thread has kept. A worker calls it just before it ends.
pub(crate) fn free_thread_state() {
    if KEEPS_STATE.get() {
        // SAFETY: this matches the `PyGILState_Ensure` that has kept the state, which the release
        // at the end of `with_gil` then frees.
        with_gil(|_| unsafe { PyGILState_Release(PyGILState_STATE::PyGILState_LOCKED) });
    }
}

/// Has [`with_gil`] keep this thread's Python state between uses, as it does for hostline's
/// workers. Call it on a long-lived thread of another pool.
pub fn keep_thread_state() {
    IS_LONG_LIVED.set(true);
}

/// Refuses [`with_gil`] from now on, and gives those inside it `limit` to leave.
pub fn close(gil: Gil, limit: Duration) {
    CLOSED.store(true, SeqCst);
    let start = Instant::now();
    without_gil(gil, || {
        while ATTACHED.load(SeqCst) > 0 && start.elapsed() < limit {
            std::thread::sleep(Duration::from_millis(1));
        }
    });
}

/// Forgets the threads that a forked child does not have.
pub(crate) extern "C" fn after_fork() {
    crate::interpreter::fork::in_child();
    ATTACHED.store(0, SeqCst);
    COLLECTION_DUE.store(false, SeqCst);
}

/// A value that needs the GIL to be used or dropped, but may be owned and let go of on any thread.
///
/// Letting go never blocks and runs no Python, so it is safe under a lock. The value is dropped
/// when the current call returns to Python, or else soon by the reaper; after shutdown it is
/// leaked.
pub struct NeedsGil<T: 'static>(ManuallyDrop<T>);

/// A Python object that any thread may own.
pub type Held = NeedsGil<Object>;

// SAFETY: the value is used and dropped only with the GIL held.
unsafe impl<T> Send for NeedsGil<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for NeedsGil<T> {}

impl<T> NeedsGil<T> {
    pub fn new(value: T) -> NeedsGil<T> {
        NeedsGil(ManuallyDrop::new(value))
    }

    pub fn get(&self, _: Gil) -> &T {
        &self.0
    }

    pub fn into_inner(self, _: Gil) -> T {
        // SAFETY: `self` is never dropped, so the value is taken once.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }
    }
}

/// The values that are waiting to be dropped. It is a lock-free stack, since a fork could leave a
/// lock held.
static GARBAGE: AtomicPtr<Link> = AtomicPtr::new(ptr::null_mut());
/// What is left of the garbage that is being freed. A destructor can let go of the GIL, and a
/// thread that then returns from a wait must still be able to free its call's arguments.
static TAKEN: AtomicPtr<Link> = AtomicPtr::new(ptr::null_mut());
static COLLECTION_DUE: AtomicBool = AtomicBool::new(false);

struct Link {
    next: *mut Link,
    free: unsafe fn(*mut Link),
}

#[repr(C)]
struct Node<T>(Link, T);

impl<T> Drop for NeedsGil<T> {
    fn drop(&mut self) {
        unsafe fn free<T>(link: *mut Link) {
            // SAFETY: `link` is the start of the box that is made below.
            drop(unsafe { Box::from_raw(link.cast::<Node<T>>()) });
        }
        // SAFETY: nothing uses the field after `drop`.
        let value = unsafe { ManuallyDrop::take(&mut self.0) };
        let node = Node(Link { next: ptr::null_mut(), free: free::<T> }, value);
        let link = Box::into_raw(Box::new(node)).cast::<Link>();
        let _ = GARBAGE.fetch_update(SeqCst, Relaxed, |head| {
            // SAFETY: no other thread sees the node until this update succeeds.
            unsafe { (*link).next = head };
            Some(link)
        });
        if !ENTERED.get() && !CLOSED.load(Acquire) && !COLLECTION_DUE.swap(true, SeqCst) {
            let collect = || _ = with_gil(|_| COLLECTION_DUE.store(false, SeqCst));
            FOREIGN_OBJECTS.defer(Box::new(collect));
        }
    }
}

fn collect(gil: Gil) {
    // A destructor can get here while an exception is on its way, which deleters must not see.
    let raised = take_raised(gil);
    let take = |list: &AtomicPtr<Link>| NonNull::new(list.swap(ptr::null_mut(), SeqCst));
    let mut own = take(&GARBAGE);
    while let Some(link) = own.or_else(|| take(&TAKEN)) {
        // SAFETY: a swap made this thread the only owner of the node.
        unsafe {
            let Link { next, free } = link.read();
            own = NonNull::new(TAKEN.swap(next, SeqCst));
            free(link.as_ptr());
        }
    }
    if let Some(exception) = raised {
        restore(exception);
    }
}

/// A runtime value inside a Python object. When it is dropped, the Python objects that it has kept
/// alive are released at once, and not later by the reaper.
pub struct PythonOwned<T>(ManuallyDrop<T>, Gil);

// SAFETY: a reference reaches only the value.
unsafe impl<T: Sync> Sync for PythonOwned<T> {}

impl<T> PythonOwned<T> {
    pub fn new(gil: Gil, value: T) -> PythonOwned<T> {
        PythonOwned(ManuallyDrop::new(value), gil)
    }
}

impl<T> Deref for PythonOwned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Drop for PythonOwned<T> {
    fn drop(&mut self) {
        // SAFETY: nothing uses the field after `drop`.
        entered(self.1, || unsafe { ManuallyDrop::drop(&mut self.0) });
    }
}
