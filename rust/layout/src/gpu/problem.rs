//! One slice of a copy in the words that a GPU moves, and the model of what moving them costs.
//!
//! A cost is a time, as a multiple of a plain copy's. It only ranks the ways to do one copy.

use super::params::{GROUP, SECTOR, VECTOR};
use crate::{Axes, Axis, Mapping};

/// The integer instructions that an H100 can spend on each byte that it copies at full speed.
const INSTRUCTIONS_PER_BYTE: f32 = 10.0;

/// Where the slices of an array lie. Plans depend only on how these numbers are aligned within a
/// sector.
#[derive(Clone, Copy)]
pub struct Position {
    /// The address of the first element of the first slice.
    pub address: usize,
    /// The bytes from one slice to the next, or 0 if there is only one.
    pub step: usize,
}

#[derive(Clone, Debug)]
pub struct Problem {
    /// The axes are ordered as in a [`Mapping`], but count words instead of elements.
    pub axes: Axes,
    pub src: Operand,
    pub dst: Operand,
    pub converts: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Operand {
    /// The bytes of one access.
    pub word: usize,
    /// The bytes from the first element to the first word.
    pub offset: isize,
    /// The address of the first word, with the meaning that it has in a [`Position`].
    pub address: usize,
    pub step: usize,
}

impl Operand {
    fn new(Position { address, step }: Position, offset: isize, word: usize) -> Operand {
        Operand { word, offset, address: address.wrapping_add_signed(offset), step }
    }

    /// A number that is as aligned as the first words of all slices.
    pub fn starts(&self) -> usize {
        self.address | self.step
    }

    fn shift(&mut self, bytes: isize) {
        self.offset += bytes;
        self.address = self.address.wrapping_add_signed(bytes);
    }
}

impl Problem {
    /// Describes a copy. Its word is the widest access, up to a vector, that is aligned throughout
    /// both arrays.
    pub fn copying(mapping: Mapping, src: Position, dst: Position) -> Problem {
        let Mapping { mut axes, src_offset, dst_offset, itemsize, .. } = mapping;
        let mut src = Operand::new(src, src_offset, itemsize);
        let mut dst = Operand::new(dst, dst_offset, itemsize);
        let strides = axes.iter().fold(0, |bits, axis| bits | axis.src | axis.dst) as usize;
        let word = alignment(strides | itemsize | src.starts() | dst.starts()).min(VECTOR);
        if itemsize > word {
            let stride = word as isize;
            axes.insert(0, Axis::new(itemsize / word, stride, stride));
        }
        (src.word, dst.word) = (word, word);
        Problem { axes, src, dst, converts: false }
    }

    /// Describes a conversion. Its word is one element, aligned or not.
    pub fn converting(mapping: Mapping, src: Position, dst: Position) -> Problem {
        let src = Operand::new(src, mapping.src_offset, mapping.src_itemsize);
        let dst = Operand::new(dst, mapping.dst_offset, mapping.itemsize);
        Problem { axes: mapping.axes, src, dst, converts: true }
    }

    /// Describes the same conversion with a group of elements as the word, if the innermost axis
    /// divides into groups.
    pub fn in_groups(&self) -> Option<Problem> {
        let mut grouped = self.clone();
        let inner = grouped.axes.first_mut().filter(|inner| {
            (inner.src, inner.dst) == (self.src.word as isize, self.dst.word as isize)
                && inner.extent.is_multiple_of(GROUP)
        })?;
        inner.extent /= GROUP;
        inner.src *= GROUP as isize;
        inner.dst *= GROUP as isize;
        grouped.src.word *= GROUP;
        grouped.dst.word *= GROUP;
        grouped.is_aligned().then_some(grouped)
    }

    pub fn is_aligned(&self) -> bool {
        self.starts(0, &self.src, |axis| axis.src) >= self.src.word
            && self.starts(0, &self.dst, |axis| axis.dst) >= self.dst.word
    }

    /// The alignment of all places along the axes from `axis` outwards.
    fn starts(&self, axis: usize, array: &Operand, stride: fn(&Axis) -> isize) -> usize {
        let outer = self.axes[axis..].iter();
        alignment(outer.fold(array.starts(), |bits, axis| bits | stride(axis) as usize))
    }

    pub fn count(&self) -> usize {
        self.axes.iter().map(|axis| axis.extent).product()
    }

    /// The size of a plain copy that reads and writes as much as `words` do.
    pub fn bytes(&self, words: usize) -> f32 {
        (words * (self.src.word + self.dst.word)) as f32 / 2.0
    }

    pub fn outermost(&self) -> Axis {
        self.axes[self.axes.len() - 1]
    }

    /// Cuts the outermost axis in two.
    pub fn split(&self, middle: usize) -> [Problem; 2] {
        let outer = self.outermost();
        [0..middle, middle..outer.extent].map(|range| {
            let mut part = self.clone();
            part.axes.pop();
            part.axes.extend((range.len() > 1).then_some(Axis { extent: range.len(), ..outer }));
            part.src.shift(range.start as isize * outer.src);
            part.dst.shift(range.start as isize * outer.dst);
            part
        })
    }

    /// The cost of a direct kernel, which follows the destination's order and locates each word by
    /// itself.
    pub fn direct_cost(&self) -> f32 {
        let inner = self.axes[0];
        // Neighbouring threads share sectors, whatever lies between their words.
        let src_run = self.bytes(if inner.src.unsigned_abs() < SECTOR { inner.extent } else { 1 });
        let reads = read_end_cost(self.starts(1, &self.src, |axis| axis.src)) / src_run;
        let writes = match self.axes.get(1) {
            Some(next) if next.dst as usize != self.dst.word * inner.extent => {
                let starts = self.starts(1, &self.dst, |axis| axis.dst);
                write_end_cost(starts) / self.bytes(inner.extent)
            }
            _ => 0.0,
        };
        let narrowness = (VECTOR as f32 - self.bytes(1)) / 100.0;
        (1.0 + reads + writes + narrowness).max(self.instruction_cost(12 + 12 * self.axes.len()))
    }

    /// The cost of spending this many instructions to locate and move each word.
    pub fn instruction_cost(&self, instructions: usize) -> f32 {
        let converting = if self.converts { 20 } else { 0 };
        (instructions + converting) as f32 / (INSTRUCTIONS_PER_BYTE * self.bytes(1))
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

/// What the ends of a run that is written cost, in bytes copied. With ECC, a partly written sector
/// has to be read first.
pub fn write_end_cost(alignment: usize) -> f32 {
    if alignment >= SECTOR { 12.0 } else { 44.0 }
}
