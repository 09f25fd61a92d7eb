//! Every instruction set and every kernel against naive loops, between guard pages.

mod copies;
mod jobs;
mod pages;
mod pairs;
mod values;
mod wide;

use std::time::{Duration, Instant};
use std::{env, ptr, slice};

use fastrand::Rng;

use super::plan::Policy;
use super::simd::{INSTRUCTION_SETS, InstructionSet};
use crate::{Layout, Real};

/// A multiple of every page size.
const GUARD: usize = 64 << 10;
const ARENA_BYTES: usize = 8 << 20;

/// Memory between two pages that fault when touched.
struct Guarded {
    start: *mut u8,
    len: usize,
}

impl Guarded {
    fn new(len: usize) -> Guarded {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a fresh mapping, whose middle is then opened.
        unsafe {
            let mapping =
                libc::mmap(ptr::null_mut(), len + 2 * GUARD, libc::PROT_NONE, flags, -1, 0);
            let start = mapping.wrapping_byte_add(GUARD);
            assert_eq!(libc::mprotect(start, len, libc::PROT_READ | libc::PROT_WRITE), 0);
            Guarded { start: start.cast(), len }
        }
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the open part of the mapping, which this owns.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }

    /// An index for the first element: against either guard, or at any alignment near the first.
    fn place(&self, layout: &Layout, rng: &mut Rng) -> usize {
        let last = self.len - layout.span().len();
        [0, last, last, rng.usize(0..128), 16 * rng.usize(0..4)][rng.usize(0..5)]
            + layout.span().start.unsigned_abs()
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        // SAFETY: the whole mapping, which nothing uses any more.
        unsafe { libc::munmap(self.start.sub(GUARD).cast(), self.len + 2 * GUARD) };
    }
}

fn available_sets() -> impl Iterator<Item = &'static InstructionSet> {
    let sets = || INSTRUCTION_SETS.iter().filter(|set| (set.is_available)());
    sets().chain(sets().all(|set| set.lanes < 4).then_some(&wide::FOUR_LANES))
}

/// `HOSTLINE_FUZZ_SECONDS` makes a fuzzer's run long, from `HOSTLINE_FUZZ_SEED` or a random seed.
struct Fuzzing {
    seed: u64,
    end: Instant,
}

impl Fuzzing {
    fn new() -> Fuzzing {
        let number = |name| env::var(name).ok().map(|value| value.parse::<u64>().expect(name));
        let seconds = number("HOSTLINE_FUZZ_SECONDS");
        let seed = number("HOSTLINE_FUZZ_SEED").unwrap_or(seconds.map_or(2, |_| fastrand::u64(..)));
        println!("seed {seed}");
        Fuzzing { seed, end: Instant::now() + Duration::from_secs(seconds.unwrap_or(0)) }
    }

    /// Numbers at least `fewest` cases.
    fn cases(&self, fewest: usize) -> impl Iterator<Item = usize> {
        (0..).take_while(move |&case| case < fewest || Instant::now() < self.end)
    }
}

/// Reaches the paths of large arrays with small ones.
fn random_policy(rng: &mut Rng, set: &'static InstructionSet) -> Policy {
    Policy {
        block_bytes: 1 << rng.usize(7..17),
        streams: rng.bool(),
        misalignment: [rng.usize(0..64), rng.usize(0..64)],
        choice: rng.bool().then(|| rng.usize(0..420)),
        ..Policy::new(set, 0)
    }
}

fn read_bits(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

/// Which NaN a conversion gives is not defined.
fn is_same_value(real: Real, first: u64, second: u64) -> bool {
    first == second || real.decode(first).is_nan() && real.decode(second).is_nan()
}

fn random_shape(rng: &mut Rng, most_bytes: usize) -> (Vec<usize>, usize) {
    let itemsize = match rng.usize(0..20) {
        0 => rng.usize(1..5000),
        1..5 => rng.usize(1..70),
        _ => [1, 1, 2, 2, 4, 4, 8, 16][rng.usize(0..8)],
    };
    let (mut shape, mut left) = (Vec::new(), (most_bytes / itemsize).max(1));
    for _ in 0..[0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 12][rng.usize(0..13)] {
        let most = [4, 4, 20, 70, 300, 5000][rng.usize(0..6)];
        let extent = rng.usize(1..=left.min(most));
        shape.push(if rng.usize(0..4) == 0 { 1 << extent.ilog2() } else { extent });
        left /= extent;
    }
    rng.shuffle(&mut shape);
    (shape, itemsize)
}

/// Axes in any order; some reversed, stepped or padded; in a source, some broadcast or overlapping.
fn random_layout(rng: &mut Rng, shape: &[usize], itemsize: usize, is_source: bool) -> Layout {
    let mut order: Vec<_> = (0..shape.len()).collect();
    rng.shuffle(&mut order);
    let (mut strides, mut step, is_dense) = (vec![0; shape.len()], itemsize as isize, rng.bool());
    for axis in order {
        let oddity = if is_dense { usize::MAX } else { rng.usize(0..10) };
        match oddity {
            0 => step *= rng.isize(2..4),
            1 => step += rng.isize(1..20),
            2 if is_source => continue,
            3 if is_source => step = rng.isize(1..=step),
            _ => {}
        }
        strides[axis] = if !is_dense && rng.usize(0..4) == 0 { -step } else { step };
        step *= shape[axis] as isize;
    }
    Layout::new(shape, &strides, itemsize).unwrap()
}
