//! Semaphores, fences, and the queue operations that they order.
//!
//! An operation is *held* in the semaphores that it waits for, so a backlog costs no thread and no
//! scan. Once they let it go it is *active*: a worker runs it, or it is issued to a GPU, where its
//! signals become *promises* that later copies wait for as CUDA events.

mod backlog;
mod countdown;
mod device_state;
mod events;
mod failure;
mod fence;
mod in_stream;
mod operation;
mod propagation;
mod queues;
mod semaphore;
mod shared;
mod stream_pool;
mod synchronize;
mod work;
mod workers;

pub(crate) use backlog::wait_for_active;
pub use fence::Fence;
pub use queues::Order;
pub use semaphore::{Semaphore, Subscription};
pub(crate) use work::{Executable, Work};

use crate::threads::counter;
