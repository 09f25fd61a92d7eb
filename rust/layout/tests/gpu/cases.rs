//! The copies to test: the benchmark's, and seeded random ones.

use fastrand::Rng;
use hostline_layout::{Layout, Pair};

use crate::runner::array;

#[derive(Debug)]
pub struct Case {
    pub from: Layout,
    pub to: Layout,
    /// Where in a sector each array's span starts.
    pub src_skew: usize,
    pub dst_skew: usize,
}

impl Case {
    /// From a dense array of `shape` to a dense one.
    pub fn transpose(shape: &[usize], axes: &[isize], itemsize: usize) -> Case {
        let from = Layout::dense(shape, itemsize).unwrap().transposed(Some(axes)).unwrap();
        Case { to: from.to_dense(), from, src_skew: 0, dst_skew: 0 }
    }

    /// Between spans that begin at these addresses.
    pub fn pair(&self, src: usize, dst: usize) -> Pair<'_> {
        Pair { src: array(src, &self.from).into(), dst: array(dst, &self.to).into(), convert: None }
    }

    /// The transposes of the benchmark.
    pub fn listed() -> Vec<Case> {
        let text = include_str!("../../../../benchmarks/layout_cases.json");
        let cases: Vec<serde_json::Value> = serde_json::from_str(text).unwrap();
        let parse = |case: &serde_json::Value| {
            let shape: Vec<usize> = serde_json::from_value(case["shape"].clone()).unwrap();
            let axes: Vec<isize> = serde_json::from_value(case["perm"].clone()).unwrap();
            let bits = case["dtype"].as_str().unwrap().trim_start_matches(char::is_alphabetic);
            Case::transpose(&shape, &axes, bits.parse::<usize>().unwrap() / 8)
        };
        cases.iter().map(parse).collect()
    }

    /// A transpose of rank 2 to 6 and about 200 MB, with awkward extents.
    pub fn large(random: &mut Rng) -> Case {
        let (itemsize, rank) = (1 << random.usize(0..5), random.usize(2..=6));
        let shape = shape(random, rank, 200e6 / itemsize as f64);
        let mut axes: Vec<isize> = (0..rank as isize).collect();
        while axes.is_sorted() {
            random.shuffle(&mut axes);
        }
        Case::transpose(&shape, &axes, itemsize)
    }

    /// A transpose of small elements that may just allow packing them, or just not.
    pub fn nearly_aligned(random: &mut Rng, bytes: f64) -> Case {
        let (itemsize, rank) = (random.usize(1..=2), random.usize(2..=3));
        let mut shape = shape(random, rank, bytes.max(8192.0));
        for extent in &mut shape {
            *extent = extent.next_multiple_of(random.choice([2, 4, 16, 32, 32]).unwrap());
        }
        let from = layout(random, &shape, itemsize, 4, true);
        let to = layout(random, &shape, itemsize, 16, false);
        let mut skew = || random.choice([0, 0, 0, 2, 4, 16]).unwrap();
        Case { from, to, src_skew: skew(), dst_skew: skew() }
    }

    /// About `bytes` in any strides and at any alignment.
    pub fn strided(random: &mut Rng, bytes: f64) -> Case {
        let itemsize = random.choice([1, 1, 1, 2, 2, 4, 4, 8, 16, 3, 12, 40]).unwrap();
        let rank = random.choice([1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 9, 13]).unwrap();
        let mut shape = shape(random, rank, bytes / itemsize as f64);
        for extent in shape.iter_mut().filter(|extent| **extent > 8) {
            *extent = extent.next_multiple_of(random.choice([1, 1, 4, 16]).unwrap());
        }
        let mut side = |may_repeat: bool| {
            let unit = if random.u8(..8) == 0 { 1 } else { itemsize };
            let skew = if random.bool() { 0 } else { random.usize(..32) / unit * unit };
            (layout(random, &shape, itemsize, unit, may_repeat), skew)
        };
        let ((from, src_skew), (to, dst_skew)) = (side(true), side(false));
        Case { from, to, src_skew, dst_skew }
    }
}

pub fn shape(random: &mut Rng, rank: usize, count: f64) -> Vec<usize> {
    let weights: Vec<f64> = (0..rank).map(|_| 0.05 + random.f64()).collect();
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| (count.powf(weight / total).round() as usize).max(2)).collect()
}

/// Axes in any order. In half of the layouts some are reversed, sliced, padded or repeated.
pub fn layout(
    random: &mut Rng,
    shape: &[usize],
    itemsize: usize,
    unit: usize,
    may_repeat: bool,
) -> Layout {
    let mut order: Vec<usize> = (0..shape.len()).collect();
    random.shuffle(&mut order);
    let kinds = if random.bool() { 8 + shape.len() } else { usize::MAX };
    let (mut strides, mut step) = (vec![0; shape.len()], itemsize);
    for axis in order {
        let kind = random.usize(..kinds);
        let stride = match kind {
            0 => step * 2,
            1 | 2 => step + unit * random.usize(1..=4),
            3 if may_repeat => 0,
            4 if may_repeat => step / 2 / unit * unit,
            _ => step,
        };
        let reversed = kinds != usize::MAX && random.u8(..4) == 0;
        strides[axis] = if reversed { -(stride as isize) } else { stride as isize };
        step = step.max(stride * shape[axis]);
    }
    Layout::new(shape, &strides, itemsize).unwrap()
}
