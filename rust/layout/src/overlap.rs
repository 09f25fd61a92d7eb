//! Whether elements share bytes. In general that is a knapsack problem, so the search has a budget
//! and answers "they may" when it runs out. Slices, transposes and interleavings take a few steps.

use smallvec::SmallVec;

use crate::Layout;

/// A wrong "may share" costs only a temporary, so this search gives up early.
const SHARING_STEPS: usize = 1 << 10;
/// A wrong "overlaps itself" refuses a destination, so this one may take some milliseconds.
const SELF_OVERLAP_STEPS: usize = 1 << 20;

/// A term stands for any multiple of `stride` from 0 to `most` times. Its numbers are wide because
/// the sum of two spans needs more than 64 bits.
#[derive(Clone, Copy)]
struct Term {
    stride: i128,
    most: i128,
}

type Terms = SmallVec<[Term; 8]>;

fn terms(layout: &Layout) -> impl Iterator<Item = Term> {
    (layout.shape().iter().zip(layout.strides()))
        .filter(|axis| *axis.0 > 1)
        .map(|(&extent, &stride)| Term { stride: (stride as i128).abs(), most: extent as i128 - 1 })
}

fn reach(terms: &[Term]) -> i128 {
    terms.iter().map(|term| term.stride * term.most).sum()
}

/// Whether `terms`, whose strides are positive and rise, may add up to something in `low..=high`.
fn may_sum_to(terms: &[Term], low: i128, high: i128, steps: &mut usize) -> bool {
    let Some((largest, rest)) = terms.split_last() else {
        return low <= 0 && 0 <= high;
    };
    let divisor = terms.iter().fold(0, |divisor, term| gcd(term.stride as u64, divisor));
    if high - high.rem_euclid(divisor.into()) < low {
        return false;
    }
    let fewest = -(reach(rest) - low).div_euclid(largest.stride);
    let most = high.div_euclid(largest.stride);
    (fewest.max(0)..=most.min(largest.most)).any(|times| {
        let taken = times * largest.stride;
        *steps = steps.saturating_sub(terms.len());
        *steps == 0 || may_sum_to(rest, low - taken, high - taken, steps)
    })
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// Whether two arrays, given by the addresses of their first elements, may have a byte in common.
/// `false` is certain. Interleaved arrays, such as two columns of one matrix, have none.
#[inline]
pub fn may_share_bytes(a_address: usize, a: &Layout, b_address: usize, b: &Layout) -> bool {
    let placed = |address: usize, layout: &Layout| {
        let span = layout.span();
        (address as i128 + span.start as i128, address as i128 + span.end as i128)
    };
    let ((a_start, a_end), (b_start, b_end)) = (placed(a_address, a), placed(b_address, b));
    a_start.max(b_start) < a_end.min(b_end) && may_meet(a, b, b_end - 1 - a_start)
}

/// Counts up from the first byte of `a` and down from the last byte of `b`, `distance` further on.
fn may_meet(a: &Layout, b: &Layout, distance: i128) -> bool {
    let mut terms: Terms = terms(a).chain(terms(b)).filter(|term| term.stride > 0).collect();
    terms.sort_unstable_by_key(|term| term.stride);
    terms.dedup_by(|next, kept| {
        let same = next.stride == kept.stride;
        kept.most += if same { next.most } else { 0 };
        same
    });
    let within_items = a.itemsize() as i128 + b.itemsize() as i128 - 2;
    may_sum_to(&terms, distance - within_items, distance, &mut { SHARING_STEPS })
}

impl Layout {
    /// Whether two different indices share a byte, which rules an array out as a destination.
    /// Axes that interleave without touching do not count.
    #[inline]
    pub fn overlaps_itself(&self) -> bool {
        !self.is_dense() && self.has_colliding_indices()
    }

    fn has_colliding_indices(&self) -> bool {
        let mut terms: Terms = terms(self).collect();
        terms.sort_unstable_by_key(|term| term.stride);
        if self.nbytes() > self.span().len() || terms.first().is_some_and(|term| term.stride == 0) {
            return true;
        }
        // Two indices differ by a positive step on their outermost differing axis, and by a step
        // of either sign on each axis inside it.
        let slack = self.itemsize() as i128 - 1;
        let mut steps = SELF_OVERLAP_STEPS;
        (0..terms.len()).any(|outermost| {
            let (inner, Term { stride, most }) = (&terms[..outermost], terms[outermost]);
            let centre = reach(inner) - stride;
            centre + slack >= 0 && {
                let mut differences: Terms =
                    inner.iter().map(|&term| Term { most: 2 * term.most, ..term }).collect();
                differences.push(Term { stride, most: most - 1 });
                may_sum_to(&differences, centre - slack, centre + slack, &mut steps)
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use fastrand::Rng;

    use super::*;

    fn random_layout(rng: &mut Rng) -> Layout {
        let rank = rng.usize(0..4);
        let shape: Vec<_> = (0..rank).map(|_| rng.usize(0..6)).collect();
        let strides: Vec<_> = (0..rank).map(|_| rng.isize(-40..40)).collect();
        Layout::new(&shape, &strides, rng.usize(1..5)).unwrap()
    }

    fn bytes(address: usize, layout: &Layout) -> HashSet<isize> {
        let mut bytes: Vec<_> = (address as isize..).take(layout.itemsize()).collect();
        for (&extent, &stride) in layout.shape().iter().zip(layout.strides()) {
            let along = |byte| (0..extent as isize).map(move |index| byte + index * stride);
            bytes = bytes.into_iter().flat_map(along).collect();
        }
        bytes.into_iter().collect()
    }

    #[test]
    fn both_checks_agree_with_listing_every_byte() {
        let mut rng = Rng::with_seed(1);
        for _ in 0..20_000 {
            let (a, b, at) =
                (random_layout(&mut rng), random_layout(&mut rng), rng.usize(950..1050));
            assert_eq!(a.overlaps_itself(), bytes(0, &a).len() < a.nbytes(), "{a:?}");
            let shared = !bytes(1000, &a).is_disjoint(&bytes(at, &b));
            assert_eq!(may_share_bytes(1000, &a, at, &b), shared, "{a:?} {b:?} at {at}");
        }
    }

    #[test]
    fn large_interleaved_layouts_are_decided() {
        let column = Layout::new(&[1 << 20, 1 << 20], &[12 << 21, 12], 4).unwrap();
        assert!(!may_share_bytes(0, &column, 4, &column));
        assert!(may_share_bytes(0, &column, 12, &column));
        assert!(!Layout::new(&[1 << 30, 2], &[8, 12], 4).unwrap().overlaps_itself());
        assert!(Layout::new(&[1 << 30, 3], &[8, 12], 4).unwrap().overlaps_itself());
    }
}
