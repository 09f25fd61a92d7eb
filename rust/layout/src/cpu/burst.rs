//! Decides how many threads a copy is worth.
//!
//! Waking a helper costs its caller about 12 µs, and the helper starts later still. But a helper
//! spins for a moment after each job, and one that is still awake costs next to nothing. So a copy
//! that comes right after another, in a *burst*, is shared out from a much smaller size than a copy
//! that comes alone.

use std::cell::Cell;
use std::time::Instant;

use super::pool::SPIN;

/// The least that each thread must get to do: in a burst, and otherwise.
const BURST_BYTES: usize = 96 << 10;
const LONE_BYTES: usize = 1 << 20;

thread_local! {
    /// When this thread last finished a copy for which [`may_share`] is true.
    static LAST_END: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Whether a copy of this size can be worth a second thread.
#[inline]
pub fn may_share(nbytes: usize) -> bool {
    nbytes > 2 * BURST_BYTES
}

/// Calls `copy` with the number of threads that `nbytes` are worth now, from 1 to `most`.
#[inline]
pub fn with_threads<T>(nbytes: usize, most: usize, copy: impl FnOnce(usize) -> T) -> T {
    if most < 2 || !may_share(nbytes) {
        return copy(1);
    }
    let is_in_burst = LAST_END.get().is_some_and(|end| end.elapsed() < SPIN);
    let value = copy((nbytes / if is_in_burst { BURST_BYTES } else { LONE_BYTES }).clamp(1, most));
    LAST_END.set(Some(Instant::now()));
    value
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_burst_shares_out_smaller_copies() {
        // A time in the future is in a burst however slowly this test runs.
        let (recent, old) = (Instant::now() + Duration::from_secs(3600), Instant::now() - SPIN);
        let threads = |last_end, nbytes| {
            LAST_END.set(last_end);
            with_threads(nbytes, 8, |threads| threads)
        };
        let sizes = [192 << 10, 384 << 10, 2 << 20, 1 << 30];
        assert_eq!(sizes.map(|nbytes| threads(Some(recent), nbytes)), [1, 4, 8, 8]);
        assert_eq!(sizes.map(|nbytes| threads(Some(old), nbytes)), [1, 1, 2, 8]);
        assert_eq!(threads(None, 512 << 10), 1);
        assert!(LAST_END.get().is_some());
    }
}
