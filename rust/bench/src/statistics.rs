//! What is said about a series of samples.

use std::convert::Infallible;
use std::ops::RangeInclusive;

/// With fewer samples than this, noise is not estimated.
pub const MIN_SAMPLES_FOR_NOISE: usize = 5;

/// A running mean and variance (Welford's method).
#[derive(Clone, Copy, Debug, Default)]
pub struct Moments {
    pub count: usize,
    pub mean: f64,
    squares: f64,
}

impl Moments {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut moments = Self::default();
        values.into_iter().for_each(|value| moments.add(value));
        moments
    }

    pub fn add(&mut self, value: f64) {
        self.count += 1;
        let step = value - self.mean;
        self.mean += step / self.count as f64;
        self.squares += step * (value - self.mean);
    }

    /// The sample standard deviation, or infinity where there are too few samples to tell.
    pub fn stdev(&self) -> f64 {
        if self.count < MIN_SAMPLES_FOR_NOISE {
            return f64::INFINITY;
        }
        (self.squares / (self.count - 1) as f64).sqrt()
    }

    /// The standard deviation as a share of the mean.
    pub fn noise(&self) -> f64 {
        self.stdev() / self.mean
    }
}

/// The order statistics that NVBench reports: each is a sample, never an interpolation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quartiles {
    pub min: f64,
    pub q1: f64,
    pub median: f64,
    pub q3: f64,
    pub max: f64,
}

impl Quartiles {
    /// `samples` must not be empty.
    pub fn of(samples: &[f64]) -> Self {
        let Ok(quartiles) = Self::in_steps(samples, || Ok::<_, Infallible>(()));
        quartiles
    }

    /// Calls `between` after each pass over the samples, of which there may be millions.
    pub fn in_steps<E>(samples: &[f64], between: impl Fn() -> Result<(), E>) -> Result<Self, E> {
        let mut values = samples.to_vec();
        let [low, middle, high] = [0.25, 0.5, 0.75].map(|share| rank(share, samples.len()));
        let mut at = |among: RangeInclusive<usize>, rank: usize| {
            between()?;
            let rank = rank - among.start();
            Ok(*values[among].select_nth_unstable_by(rank, f64::total_cmp).1)
        };
        let last = samples.len() - 1;
        let median = at(0..=last, middle)?;
        let q1 = at(0..=middle, low)?;
        let min = at(0..=low, 0)?;
        let q3 = at(middle..=last, high)?;
        Ok(Self { min, q1, median, q3, max: at(high..=last, last)? })
    }
}

/// The tenth percentile, but never below the fifth quickest sample, so that its distance from the
/// minimum says how well that repeats.
pub fn tenth_percentile(samples: &[f64]) -> f64 {
    let rank = rank(0.1, samples.len()).max(MIN_SAMPLES_FOR_NOISE - 1);
    *samples.to_vec().select_nth_unstable_by(rank.min(samples.len() - 1), f64::total_cmp).1
}

fn rank(share: f64, count: usize) -> usize {
    (share * (count - 1) as f64).round() as usize
}

fn sorted(mut values: Vec<f64>) -> Vec<f64> {
    values.sort_unstable_by(f64::total_cmp);
    values
}

/// A 95% confidence interval for the median of `samples`, which are in the order taken. With
/// fewer than six samples it is their range, which covers less.
///
/// Neighbouring timings share their disturbances, so an interval that took each as independent
/// would be far too narrow. This one ranks the medians of up to 20 consecutive stretches.
pub fn median_interval(samples: &[f64], median: f64) -> (f64, f64) {
    let blocks = samples.len().min(20);
    let edge = |block: usize| block * samples.len() / blocks;
    let medians = (0..blocks).map(|block| {
        let mut values = samples[edge(block)..edge(block + 1)].to_vec();
        let middle = rank(0.5, values.len());
        *values.select_nth_unstable_by(middle, f64::total_cmp).1
    });
    let medians = sorted(medians.collect());
    let outside = ranks_outside(blocks);
    (medians[outside].min(median), medians[blocks - 1 - outside].max(median))
}

/// How many of `count` sorted values can be dropped from each end while the rest still brackets
/// the true median 95 times in 100: the sign test.
fn ranks_outside(count: usize) -> usize {
    let mut exactly = 0.5_f64.powi(count as i32);
    let mut at_most = exactly;
    let mut dropped = 0;
    loop {
        exactly *= (count - dropped) as f64 / (dropped + 1) as f64;
        at_most += exactly;
        if at_most > 0.025 {
            return dropped;
        }
        dropped += 1;
    }
}

/// How much the last tenth of `samples` differs from the first, as a share of the first, if that
/// is more than `tolerance` and their middle halves do not overlap.
pub fn drift(samples: &[f64], tolerance: f64) -> Option<f64> {
    let edge = (samples.len() / 10).max(MIN_SAMPLES_FOR_NOISE);
    if samples.len() < 4 * edge {
        return None;
    }
    let first = Quartiles::of(&samples[..edge]);
    let last = Quartiles::of(&samples[samples.len() - edge..]);
    let change = last.median / first.median - 1.0;
    let apart = last.q3 < first.q1 || first.q3 < last.q1;
    (apart && change.abs() > tolerance).then_some(change)
}

/// The warning for a result of [`drift`].
pub fn drift_warning(change: f64) -> String {
    format!(
        "Times {} by {:.0}% while they were measured, so they have not settled. Warm up or \
         measure for longer, or lock the clocks.",
        if change < 0.0 { "fell" } else { "rose" },
        100.0 * change.abs()
    )
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// Park and Miller's generator, scaled to (0, 1).
    pub fn uniform(mut state: u64) -> impl Iterator<Item = f64> {
        std::iter::repeat_with(move || {
            state = state * 48271 % 2147483647;
            state as f64 / 2147483647.0
        })
    }

    #[test]
    fn moments_of_a_textbook_series() {
        let moments = Moments::of([2.0, 4.0, 4.0, 4.0, 5.0, 5.0, 7.0, 9.0]);
        assert_eq!(moments.mean, 5.0);
        assert!((moments.stdev() - (32.0_f64 / 7.0).sqrt()).abs() < 1e-15);
        assert!((moments.noise() - 0.427617987059879).abs() < 1e-15);
    }

    #[test]
    fn a_large_offset_costs_no_precision() {
        let moments = Moments::of([1.0, 2.0, 3.0, 4.0, 5.0].map(|x| x + 1e9));
        assert!((moments.stdev() - 2.5_f64.sqrt()).abs() < 1e-12);
    }

    #[test]
    fn four_samples_have_no_noise_estimate() {
        assert_eq!(Moments::of([1.0, 2.0, 3.0, 4.0]).noise(), f64::INFINITY);
    }

    #[test]
    fn quartiles_round_to_the_nearest_rank() {
        // Ranks 1.25, 2.5 and 3.75 of 0 to 5.
        let quartiles = Quartiles::of(&[60.0, 10.0, 40.0, 30.0, 50.0, 20.0]);
        assert_eq!(quartiles, Quartiles { min: 10.0, q1: 20.0, median: 40.0, q3: 50.0, max: 60.0 });
        assert_eq!(Quartiles::of(&[7.0]).q3, 7.0);
    }

    #[test]
    fn quartiles_are_those_of_the_sorted_samples() {
        for count in 1..200 {
            let samples: Vec<f64> = uniform(count as u64).take(count).collect();
            let ordered = sorted(samples.clone());
            let Quartiles { min, q1, median, q3, max } = Quartiles::of(&samples);
            let expected = [0.0, 0.25, 0.5, 0.75, 1.0].map(|share| ordered[rank(share, count)]);
            assert_eq!([min, q1, median, q3, max], expected);
        }
    }

    #[test]
    fn the_tenth_percentile_has_five_samples_under_it() {
        let squares: Vec<f64> = (0..=100).rev().map(|n| f64::from(n * n)).collect();
        assert_eq!(tenth_percentile(&squares), 100.0);
        assert_eq!(tenth_percentile(&squares[91..]), 16.0);
        assert_eq!(tenth_percentile(&[3.0]), 3.0);
    }

    #[test]
    fn ranks_match_the_binomial_table() {
        let expected = [0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 4, 4, 4, 5];
        assert_eq!((1..=20).map(ranks_outside).collect::<Vec<_>>(), expected);
        let samples: Vec<f64> = (1..=20).map(f64::from).collect();
        assert_eq!(median_interval(&samples, 11.0), (6.0, 15.0));
    }

    #[test]
    fn the_interval_covers_the_median_of_correlated_samples() {
        let mut random = uniform(1);
        let covered = (0..400).filter(|_| {
            let mut level = 0.0;
            let mut step = |shock: f64| {
                level = 0.9 * level + shock - 0.5;
                level
            };
            let samples: Vec<f64> = random.by_ref().take(2000).map(&mut step).collect();
            let (low, high) = median_interval(&samples, Quartiles::of(&samples).median);
            assert!(high - low < 0.8);
            (low..=high).contains(&0.0)
        });
        assert!(covered.count() >= 368);
    }

    #[test]
    fn drift_is_told_from_noise() {
        let noisy: Vec<f64> = uniform(2).take(1000).map(|x| 1.0 + x).collect();
        assert_eq!(drift(&noisy, 0.03), None);
        let step = [vec![4.0; 80], vec![3.0; 920]].concat();
        assert_eq!(drift(&step, 0.03), Some(-0.25));
        assert_eq!(drift(&step, 0.3), None);
    }
}
