//! Which of two workloads is quicker, on a machine whose speed keeps changing.
//!
//! The two take turns, each turn so short that both meet the same machine, and every pair of turns
//! gives one ratio. The median of those ignores the pairs that something interrupted. Which goes
//! first follows the Thue-Morse sequence, so nothing periodic can keep falling on the same one.

use anyhow::Result;
use hostline_runtime::Stream;

use super::{Measurement, Method, Options, Sampler, enter, prepare, summarise};
use crate::Workload;
use crate::statistics::{Quartiles, median_interval};
use crate::workload::HostClock;

/// Eight ratios all lie above their true median once in 256 times.
const MIN_PAIRS: usize = 8;
/// Where samples take less wall time than this, a turn is the quickest of several. That leaves out
/// the first, which finds the other workload's data in the caches.
const SHORT_SAMPLE: f64 = 1e-3;
const SHORT_SAMPLES_PER_TURN: usize = 3;

/// What became of the time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Slow,
    Fast,
    Same,
    Noisy,
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Status::Slow => "SLOW",
            Status::Fast => "FAST",
            Status::Same => "SAME",
            Status::Noisy => "NOISY",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Comparison {
    /// The second workload's time over the first's.
    pub ratio: f64,
    /// A 95% confidence interval for it.
    pub interval: (f64, f64),
    pub status: Status,
    pub measurements: [Measurement; 2],
}

/// Times two workloads in turn, each as [`super::measure`] would. `threshold` is the smallest
/// change that counts, as a fraction.
pub fn compare(
    workloads: [&dyn Workload; 2],
    stream: Option<&Stream>,
    options: &Options,
    threshold: f64,
) -> Result<Comparison> {
    let _entered = enter(stream, options)?;
    let mut samplers = prepare_alike(workloads, stream, options)?;
    let mut quickest = [f64::INFINITY; 2];
    for side in [0, 1, 1, 0] {
        let clock = HostClock::new();
        samplers[side].take()?;
        quickest[side] = quickest[side].min(clock.seconds());
    }
    let is_short = quickest.iter().all(|&time| time < SHORT_SAMPLE);
    let per_turn = if is_short { SHORT_SAMPLES_PER_TURN } else { 1 };
    let (clock, mut next_look) = (HostClock::new(), options.min_time);
    let (mut times, mut ratios) = ([Vec::new(), Vec::new()], Vec::new());
    let mut all = [Vec::new(), Vec::new()];
    loop {
        let first = ratios.len().count_ones() as usize % 2;
        for side in [first, 1 - first] {
            let take = |_| samplers[side].take().inspect(|&time| all[side].push(time));
            let mut turn = (0..per_turn).map(take);
            times[side].push(turn.try_fold(f64::INFINITY, |best, it| it.map(|t| best.min(t)))?);
        }
        ratios.push(times[1][ratios.len()] / times[0][ratios.len()]);
        let now = clock.seconds();
        if now < next_look || ratios.len() < MIN_PAIRS {
            continue;
        }
        let ratio = Quartiles::of(&ratios).median;
        let interval = median_interval(&ratios, ratio);
        let totals = Totals::of(&all, ratio);
        let is_decided = side_of(interval.0, threshold) == side_of(interval.1, threshold)
            && totals != Totals::Unexplained;
        if now >= options.max_time || is_decided && options.is_precise(ratio, interval) {
            let [first, second] = [0, 1].map(|side| {
                let samples = std::mem::take(&mut times[side]);
                summarise(&*samplers[side], samples, workloads[side], options)
            });
            let status = judge(ratio, interval, threshold);
            let mut measurements = [first?, second?];
            if let Totals::LongCalls { side, ratio } = totals {
                measurements[side].warnings.push(format!(
                    "Some of its calls take far longer than the rest. The ratio is a median, so \
                     it leaves them out. Over all calls the ratio is {ratio:.2}."
                ));
            }
            return Ok(Comparison { ratio, interval, status, measurements });
        }
        next_look = options.next_look(now);
    }
}

/// Samplers whose own costs are the same, so that those cancel.
fn prepare_alike<'a>(
    workloads: [&'a dyn Workload; 2],
    stream: Option<&'a Stream>,
    options: &Options,
) -> Result<[Box<dyn Sampler + 'a>; 2]> {
    let [first, second] = workloads;
    let mut samplers = [prepare(first, stream, options)?, prepare(second, stream, options)?];
    for (side, other) in [(0, 1), (1, 0)] {
        if (samplers[side].method(), samplers[other].method()) == (Method::Graph, Method::Events) {
            let options = Options { graph: Some(false), ..options.clone() };
            samplers[side] = prepare(workloads[side], stream, &options)?;
        }
        let (own, others) = (samplers[side].launches(), samplers[other].launches());
        if samplers[side].method() == samplers[other].method() && (own..=4 * own).contains(&others)
        {
            samplers[side].prefer_launches(others);
        }
    }
    Ok(samplers)
}

/// How the ratio of all samples' sums stands to the median ratio.
#[derive(Debug, PartialEq)]
enum Totals {
    Agree,
    /// More samples will even them out, or show the next.
    Unexplained,
    /// One side has occasional long calls. The machine's own interruptions fall on both.
    LongCalls {
        side: usize,
        ratio: f64,
    },
}

impl Totals {
    fn of(samples: &[Vec<f64>; 2], median_ratio: f64) -> Totals {
        let [first, second] = samples.each_ref().map(|times| times.iter().sum::<f64>());
        let (ratio, side) = (second / first, usize::from(second / first > median_ratio));
        if (ratio / median_ratio).ln().abs() < 0.2 {
            return Totals::Agree;
        }
        let long = samples.each_ref().map(|times| {
            let median = Quartiles::of(times).median;
            times.iter().filter(|&&time| time > 2.0 * median).count() as f64
        });
        match long[side] - long[1 - side] > 3.0 * (long[0] + long[1]).sqrt() {
            true => Totals::LongCalls { side, ratio },
            false => Totals::Unexplained,
        }
    }
}

fn side_of(ratio: f64, threshold: f64) -> Status {
    match ratio - 1.0 {
        change if change > threshold => Status::Slow,
        change if change < -threshold => Status::Fast,
        _ => Status::Same,
    }
}

/// A change needs an interval that is clear of half the threshold, and no change needs one that is
/// within twice the threshold.
fn judge(ratio: f64, (low, high): (f64, f64), threshold: f64) -> Status {
    let status = side_of(ratio, threshold);
    let margin = if status == Status::Same { 2.0 * threshold } else { threshold / 2.0 };
    if [low, high].iter().all(|&end| side_of(end, margin) == status) {
        status
    } else {
        Status::Noisy
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_calls_are_told_of_only_where_they_are_one_sides_own() {
        let with = |count| Vec::from_iter((0..100).map(|at| if at < count { 21.0 } else { 1.0 }));
        let totals = |first, second| Totals::of(&[with(first), with(second)], 1.0);
        assert_eq!(totals(0, 10), Totals::LongCalls { side: 1, ratio: 3.0 });
        assert_eq!(totals(15, 0), Totals::LongCalls { side: 0, ratio: 0.25 });
        assert_eq!([totals(0, 2), totals(8, 14)], [const { Totals::Unexplained }; 2]);
        assert_eq!([totals(0, 0), totals(10, 11)], [const { Totals::Agree }; 2]);
    }

    #[test]
    fn a_verdict_needs_the_interval_on_its_side() {
        for (low, ratio, high, status) in [
            (1.02, 1.05, 1.2, Status::Slow),
            (1.01, 1.05, 1.06, Status::Noisy),
            (0.5, 0.9, 0.98, Status::Fast),
            (0.5, 0.9, 0.99, Status::Noisy),
            (0.96, 1.02, 1.04, Status::Same),
            (0.99, 1.0, 1.06, Status::Noisy),
        ] {
            assert_eq!(judge(ratio, (low, high), 0.025), status);
        }
    }
}
