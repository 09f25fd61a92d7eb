//! Samples at many places on the stack.
//!
//! Where the stack lies within a page is drawn anew for each process, and some places slow an
//! interpreter by a tenth or more. A run that stayed in one place would show that as a steady time.

use std::hint::black_box;

/// So many frames span a page.
const DEPTHS: usize = 64;
/// Coprime with `DEPTHS`, and such that any few steps in a row lie far apart.
const STRIDE: usize = 39;

/// Calls `sample` at a depth that `step` chooses.
pub fn shifted<T>(step: usize, sample: impl FnOnce() -> T) -> T {
    beneath(step * STRIDE % DEPTHS, sample)
}

#[inline(never)]
fn beneath<T>(frames: usize, sample: impl FnOnce() -> T) -> T {
    let padding = [0_u8; 64];
    let result = if frames == 0 { sample() } else { beneath(frames - 1, sample) };
    black_box(&padding);
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_depths_differ_and_span_a_page() {
        let place = || std::ptr::from_ref(black_box(&black_box(0_u8))).addr();
        let mut places: Vec<_> = (0..DEPTHS).map(|step| shifted(step, place)).collect();
        places.sort_unstable();
        places.dedup();
        assert_eq!(places.len(), DEPTHS);
        assert!(places[DEPTHS - 1] - places[0] >= 4096);
    }
}
