//! The GPU planner, with the kernels' source compiled for the host under AddressSanitizer.
//!
//! Arrays lie in allocations of their exact size. For large transposes the tests also count what
//! decides their speed: the width of stores, the sectors touched and the bank conflicts.
//!
//! `cargo test --release -p hostline-layout --test gpu ten_minutes -- --ignored --nocapture` tries
//! new random layouts for ten minutes. The same with `time_to_plan` times the planner.

mod cases;
mod pairs;
mod runner;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use cases::Case;
use fastrand::Rng;
use hostline_layout::Layout;
use hostline_layout::gpu::{Launch, Options, Queue, Route, queue_pairs};
use runner::{Runner, Traffic, first_element, offsets};

/// Checks random copies while `goes_on`, and returns the kernels that they used.
fn fuzz(seed: u64, mut goes_on: impl FnMut(usize) -> bool) -> BTreeSet<&'static str> {
    let (mut random, mut runner) = (Rng::with_seed(seed), Runner::start());
    for round in (0..).take_while(|&round| goes_on(round)) {
        // Only large arrays get tiles that fill shared memory.
        let bytes = if round % 200 == 199 { 7e6 } else { 2f64.powf(9.0 + 8.0 * random.f64()) };
        let generate = if round % 4 == 0 { Case::nearly_aligned } else { Case::strided };
        runner.check_whole(&generate(&mut random, bytes));
    }
    std::mem::take(&mut runner.kernels)
}

#[test]
fn random_copies_are_exact_and_stay_inside_their_arrays() {
    assert_eq!(fuzz(1, |round| round < 250).len(), 12, "every kernel takes part");
}

#[test]
#[ignore = "takes ten minutes"]
fn random_copies_for_ten_minutes() {
    let (seed, start) = (fastrand::u64(..), Instant::now());
    println!("seed {seed}");
    let mut copies = 0;
    fuzz(seed, |round| {
        copies = round;
        start.elapsed() < Duration::from_secs(600)
    });
    println!("{copies} copies");
}

#[test]
fn copies_of_more_than_two_to_the_31_elements_reach_the_right_bytes() {
    let mut runner = Runner::start();
    let sparse = Layout::new(&[3, (1 << 31) + 5], &[1, -67], 1).unwrap();
    let cases = [
        Case::transpose(&[70001, 65537], &[1, 0], 1),
        Case::transpose(&[2, (1 << 32) + 3], &[1, 0], 2),
        Case::transpose(&[5, 1 << 24, 2048], &[1, 0, 2], 1),
        Case::transpose(&[2; 33], &Vec::from_iter((0..33).rev()), 1),
        Case { to: sparse.to_dense(), from: sparse, src_skew: 0, dst_skew: 0 },
    ];
    for case in cases {
        assert!(runner.check_sample(&case, 3).bytes_stored > 0);
    }
}

/// Bounds on what decides a large transpose's speed.
struct Limits {
    /// Bytes in sectors, for each byte stored. Blocks that share a sector each count it.
    loaded: f64,
    partly_written: f64,
    /// The share of shared memory's cycles that gathers would take at an H100's full speed, when
    /// a multiprocessor copies 6.3 bytes a cycle.
    gathering: f64,
}

fn assert_efficient(traffic: Traffic, limits: Limits, case: &Case) {
    let per_byte = |count: u64| count as f64 / traffic.bytes_stored as f64;
    let sectors = |count: u64| 32.0 * per_byte(count);
    let report = format!("{traffic:?} from {case:?}");
    assert!(per_byte(traffic.bytes_in_wide_stores) >= 0.95, "narrow stores: {report}");
    assert!(sectors(traffic.sectors_loaded) <= limits.loaded, "wasted reads: {report}");
    assert!(sectors(traffic.partial_sectors) <= limits.partly_written, "partial writes: {report}");
    assert!(per_byte(traffic.gather_passes) * 6.3 <= limits.gathering, "bank conflicts: {report}");
}

#[test]
fn listed_transposes_use_wide_stores_whole_sectors_and_few_passes() {
    let mut runner = Runner::start();
    for case in Case::listed() {
        let odd = case.from.shape().iter().all(|extent| extent % 2 == 1);
        let (loaded, partly_written) = if odd { (1.6, 0.08) } else { (1.0, 0.0) };
        let limits = Limits { loaded, partly_written, gathering: 0.5 };
        assert_efficient(runner.check_sample(&case, 4), limits, &case);
    }
}

#[test]
fn crops_of_small_elements_use_wide_stores_at_any_alignment() {
    let mut runner = Runner::start();
    for (itemsize, src_skew) in [(1, 0), (1, 7), (2, 2)] {
        let from = Layout::new(&[20000, 5003], &[5761 * itemsize, itemsize], itemsize as usize);
        let from = from.unwrap();
        let case = Case { to: from.to_dense(), from, src_skew, dst_skew: 0 };
        let limits = Limits { loaded: 1.1, partly_written: 0.05, gathering: 0.3 };
        assert_efficient(runner.check_sample(&case, 4), limits, &case);
    }
}

#[test]
fn generated_transposes_use_wide_stores_most_of_each_sector_and_few_passes() {
    let (mut random, mut runner) = (Rng::with_seed(2), Runner::start());
    for _ in 0..40 {
        let case = Case::large(&mut random);
        let limits = Limits { loaded: 2.2, partly_written: 0.3, gathering: 0.75 };
        assert_efficient(runner.check_sample(&case, 2), limits, &case);
    }
}

struct Discard;

impl Queue for Discard {
    fn copy_bytes(&mut self, _: usize, _: usize, _: usize) -> anyhow::Result<()> {
        Ok(())
    }

    fn upload(&mut self, _: &[u8]) -> anyhow::Result<usize> {
        Ok(0)
    }

    fn launch(&mut self, _: Launch) -> anyhow::Result<()> {
        Ok(())
    }
}

#[test]
#[ignore = "a benchmark, for a release build"]
fn time_to_plan() {
    let mut random = Rng::with_seed(4);
    let generated = (0..1000).map(|_| Case::large(&mut random));
    let time = |case: Case| {
        let start = Instant::now();
        queue_pairs(&[case.pair(0, 1 << 40)], &Options::default(), &mut Discard).unwrap();
        start.elapsed()
    };
    let mut times = Vec::from_iter(generated.chain(Case::listed()).map(time));
    times.sort_unstable();
    let [median, tail] = [50, 99].map(|percent| times[times.len() * percent / 100]);
    println!("{} new shapes: median {median:.1?}, 99th percentile {tail:.1?}", times.len());
}

#[test]
fn the_pieces_of_a_route_hold_each_element_once_and_fit() {
    let mut random = Rng::with_seed(3);
    for _ in 0..500 {
        let Case { from: far, to: near, .. } = Case::strided(&mut random, 3000.0);
        let most_bytes = random.usize(1..4000);
        let route = Route::new(&far, &near, most_bytes);
        let first = route.piece(0).far;
        assert!(first.nbytes() <= most_bytes.max(far.itemsize()));
        let mut found = Vec::new();
        for piece in (0..route.piece_count()).map(|index| route.piece(index)) {
            assert!(
                piece.far.nbytes() <= first.nbytes() && piece.far.is_dense() >= first.is_dense()
            );
            let within = |whole: &Layout, part: &Layout, shift: isize| {
                let start = first_element(whole).wrapping_add_signed(shift) - first_element(part);
                Vec::from_iter(offsets(part).into_iter().map(|offset| start + offset))
            };
            let packed = within(&far, &piece.far, piece.far_shift);
            let staged = offsets(&piece.staged()).into_iter().map(|at| packed[at / far.itemsize()]);
            found.extend(staged.zip(within(&near, &piece.near, piece.near_shift)));
        }
        let mut expected = Vec::from_iter(offsets(&far).into_iter().zip(offsets(&near)));
        found.sort_unstable();
        expected.sort_unstable();
        assert!(found == expected, "{far:?} to {near:?} in pieces of {most_bytes}");
    }
}
