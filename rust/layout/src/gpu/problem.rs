//! A copy in the words that a GPU moves, and the model of what moving them costs.
//!
//! A cost is a time, as a multiple of a plain copy's. It only ranks the ways to do one copy.

use super::params::{SECTOR, VECTOR};
use crate::{Axes, Axis, Mapping};

/// The integer instructions that an H100 can spend on each byte that it copies at full speed.
const INSTRUCTIONS_PER_BYTE: f32 = 10.0;

#[derive(Clone)]
pub struct Problem {
    /// As in a [`Mapping`], with the words of one item as the innermost axis.
    pub axes: Axes,
    /// The widest access, up to a vector, that is aligned throughout both arrays.
    pub word: usize,
    pub src_offset: isize,
    pub dst_offset: isize,
    /// The addresses of the first word. Only their places in a sector mean anything.
    pub src: usize,
    pub dst: usize,
}

impl Problem {
    pub fn new(mapping: Mapping, src: usize, dst: usize) -> Problem {
        let Mapping { mut axes, src_offset, dst_offset, itemsize, .. } = mapping;
        let (src, dst) = (src.wrapping_add_signed(src_offset), dst.wrapping_add_signed(dst_offset));
        let strides = axes.iter().fold(0, |bits, axis| bits | axis.src | axis.dst) as usize;
        let word = alignment(strides | itemsize | src | dst).min(VECTOR);
        if itemsize > word {
            let stride = word as isize;
            axes.insert(0, Axis::new(itemsize / word, stride, stride));
        }
        Problem { axes, word, src_offset, dst_offset, src, dst }
    }

    pub fn count(&self) -> usize {
        self.axes.iter().map(|axis| axis.extent).product()
    }

    /// Cuts the outermost axis in two.
    pub fn halves(&self) -> [Problem; 2] {
        let outer = self.axes[self.axes.len() - 1];
        let middle = outer.extent / 2;
        [0..middle, middle..outer.extent].map(|range| {
            let mut half = self.clone();
            half.axes.pop();
            half.axes.extend((range.len() > 1).then_some(Axis { extent: range.len(), ..outer }));
            half.src_offset += range.start as isize * outer.src;
            half.dst_offset += range.start as isize * outer.dst;
            half
        })
    }

    /// The direct kernel follows the destination's order, and finds each word by itself.
    pub fn direct_cost(&self) -> f32 {
        let (word, inner) = (self.word, self.axes[0]);
        let starts = |address: usize, stride: fn(&Axis) -> isize| {
            alignment(
                self.axes[1..].iter().fold(address, |bits, axis| bits | stride(axis) as usize),
            )
        };
        // Neighbouring threads share sectors, whatever lies between their words.
        let run = (word * inner.extent) as f32;
        let src_run = if inner.src.unsigned_abs() < SECTOR { run } else { word as f32 };
        let reads = read_end_cost(starts(self.src, |axis| axis.src)) / src_run;
        let writes = match self.axes.get(1) {
            Some(next) if next.dst as usize != word * inner.extent => {
                write_end_cost(starts(self.dst, |axis| axis.dst)) / run
            }
            _ => 0.0,
        };
        let narrowness = (VECTOR - word) as f32 / 100.0;
        let instructions = 12 + 12 * self.axes.len();
        (1.0 + reads + writes + narrowness).max(instruction_cost(instructions, word))
    }
}

/// The largest power of two, up to a sector, that divides `bits`.
pub fn alignment(bits: usize) -> usize {
    1 << (bits | SECTOR).trailing_zeros()
}

/// What the ends of a run that is read cost, in bytes copied. Even aligned ends cost a DRAM page.
pub fn read_end_cost(alignment: usize) -> f32 {
    if alignment >= SECTOR { 12.0 } else { 24.0 }
}

/// The same for a run that is written. With ECC, a partly written sector has to be read first.
pub fn write_end_cost(alignment: usize) -> f32 {
    if alignment >= SECTOR { 12.0 } else { 44.0 }
}

pub fn instruction_cost(instructions: usize, bytes: usize) -> f32 {
    instructions as f32 / (INSTRUCTIONS_PER_BYTE * bytes as f32)
}
