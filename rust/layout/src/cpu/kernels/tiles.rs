//! Transposes square tiles in registers, one tile in each lane. Tables give each row's and each
//! column's place, whatever axes they span.

use std::array;
use std::mem::MaybeUninit;

use super::tiling::{Step, Tiling};
use super::{Prefetcher, Source, Target};
use crate::Axis;
use crate::cpu::blocks::copy_offsets;
use crate::cpu::simd::{LANE, LINE, Vector};

/// The registers of one step. It has a group of `SIDE` vectors for each tile from top to bottom.
type Registers<V, const SIDE: usize> = [[V; SIDE]; LINE / LANE];

/// A loop that is written out, because tiles stay in registers only if every index is a constant.
macro_rules! unrolled {
    ($index:ident < $end:expr, of $($value:literal)+ => $body:block) => {
        $(if const { $value < $end } {
            let $index: usize = std::convert::identity($value);
            $body
        })+
    };
}

#[derive(Debug)]
pub struct Tiles {
    tiling: Tiling,
    /// Each row's offset in the source. A last band that is too short is moved back, or else filled
    /// up by repeating its last row.
    rows: Vec<isize>,
    /// The highest row offset in each band. A band has as many rows as one step.
    highest: Vec<isize>,
    /// Each column's offset in the target.
    columns: Vec<isize>,
    matrices: Vec<(isize, isize)>,
    column_bytes: usize,
    /// The row at which the last band starts.
    last_band: usize,
    /// Whether it is to stream, and its stores are whole lines that lie whole lines apart.
    pub streams: bool,
    /// These byte indices spread padded items out after a load, and pack them before a store.
    spread: [u8; LINE],
    pack: [u8; LINE],
}

impl Tiles {
    pub fn new(tiling: Tiling, lanes: usize) -> Tiles {
        let Tiling { origin, itemsize, spacing, .. } = tiling;
        let ((height, _), slot) = (tiling.step_size(lanes), tiling.slot());
        let mut rows: Vec<_> =
            copy_offsets(&tiling.rows).iter().map(|row| row.0 + origin.0).collect();
        let column_bytes = rows.len() * itemsize;
        let (count, mut last_band) = (rows.len(), (rows.len() - 1) / height * height);
        if tiling.moves_back(lanes) {
            rows.splice(last_band.., rows[count - height..].to_vec());
            last_band = count - height;
        }
        rows.resize(rows.len().next_multiple_of(height), rows[rows.len() - 1]);
        // A wide step shuffles each lane by itself.
        let window = if tiling.step == Step::Square { LINE } else { LANE };
        let respace = |from: usize, to: usize| {
            array::from_fn(|byte| ((byte % window / to * from + byte % window % to) % window) as u8)
        };
        let is_aligned = |axis: &Axis| axis.dst % LINE as isize == 0;
        Tiles {
            streams: tiling.target == Target::Stream
                && !tiling.is_padded()
                && height * itemsize == LINE
                && column_bytes.is_multiple_of(LINE)
                && tiling.columns.iter().chain(&tiling.matrices).all(is_aligned),
            highest: rows.chunks(height).filter_map(|band| band.iter().copied().max()).collect(),
            columns: copy_offsets(&tiling.columns)
                .iter()
                .map(|column| column.1 + origin.1)
                .collect(),
            matrices: copy_offsets(&tiling.matrices),
            spread: respace(spacing, slot),
            pack: respace(slot, itemsize),
            tiling,
            rows,
            column_bytes,
            last_band,
        }
    }

    /// # Safety
    /// As for [`super::Kernel::run`].
    #[inline(always)]
    pub unsafe fn run<V: Vector>(&self, source: Source, to: *mut u8, prefetcher: &mut Prefetcher) {
        let wanted = (self.tiling.step, self.tiling.is_padded(), self.tiling.slot());
        macro_rules! dispatch {
            ($step:ident, $padded:literal: $($slot:literal)+) => {
                $(if const { Step::$step.exists(V::LANES, V::Window::BYTES, $padded) }
                    && wanted == (Step::$step, $padded, $slot)
                {
                    const STEP: usize = Step::$step as usize;
                    return V::enabled(#[inline(always)] move || {
                        self.run_with::<V, { LANE / $slot }, STEP, $padded>(source, to, prefetcher)
                    });
                })+
            };
        }
        // SAFETY: the caller's conditions, with constants that match the tiling.
        unsafe {
            dispatch!(Square, false: 1 2 4 8 16);
            dispatch!(Wide, false: 1 2 4 8);
            dispatch!(Tall, false: 1 2 4 8);
            dispatch!(Square, true: 2 4 8);
            dispatch!(Wide, true: 2 4 8);
        }
        unreachable!("every tiling has a loop")
    }

    /// A tile has `SIDE` rows of `SIDE` items.
    #[inline(always)]
    unsafe fn run_with<V: Vector, const SIDE: usize, const STEP: usize, const PADDED: bool>(
        &self,
        source: Source,
        to: *mut u8,
        prefetcher: &mut Prefetcher,
    ) {
        let (down, across) = const { Step::ALL[STEP].tiles(V::LANES) };
        let (height, width) = (SIDE * down, SIDE * across);
        let itemsize = if PADDED { self.tiling.itemsize } else { LANE / SIDE };
        let spacing = if PADDED { self.tiling.spacing } else { LANE / SIDE };
        let streams =
            !PADDED && down * LANE == LINE && self.streams && to.addr().is_multiple_of(LINE);
        let mut spare = MaybeUninit::<[[u8; LINE]; LINE]>::uninit();
        // SAFETY: a load starts at an item, and reads the array in place only if the step's highest
        // load ends inside it. A store starts at an item, and passes its column's end only where
        // there is room.
        unsafe {
            let spread = PADDED.then_some((V::load(self.spread.as_ptr()), SIDE * spacing));
            let pack = PADDED.then_some(V::load(self.pack.as_ptr()));
            for &(src_offset, dst_offset) in &self.matrices {
                for (band, rows) in self.rows.chunks_exact(height).enumerate() {
                    let done = self.last_band.min(band * height) * itemsize;
                    let highest = self.highest[band];
                    let (to, left) = (to.offset(dst_offset).add(done), self.column_bytes - done);
                    let is_tight = left < down * LANE && !self.tiling.has_room;
                    for (step, columns) in self.columns.chunks(width).enumerate() {
                        prefetcher.advance::<V>(left.min(height * itemsize) * columns.len());
                        let offset = src_offset + (step * width * spacing) as isize;
                        let (from, rows) = match source.holds(offset + highest, across * LANE) {
                            true => (source.start.wrapping_offset(offset), rows),
                            false => copy_rows(source, offset, rows, spare.as_mut_ptr().cast()),
                        };
                        let tiles = load::<V, SIDE, STEP>(from, rows, spread);
                        if is_tight {
                            store::<V, SIDE, STEP>(&tiles, to, columns, pack, Store::Start(left));
                        } else if streams {
                            store::<V, SIDE, STEP>(&tiles, to, columns, pack, Store::Stream);
                        } else if STEP == Step::Square as usize && columns.len() == width {
                            store::<V, SIDE, STEP>(
                                &tiles,
                                to,
                                &columns[..width],
                                pack,
                                Store::Whole,
                            );
                        } else {
                            store::<V, SIDE, STEP>(&tiles, to, columns, pack, Store::Whole);
                        }
                    }
                }
            }
        }
    }
}

/// Rows of a step near the array's end, copied to `spare` where they can be read past their ends.
#[cold]
#[inline(never)]
unsafe fn copy_rows(
    source: Source,
    offset: isize,
    rows: &[isize],
    spare: *mut [u8; LINE],
) -> (*const u8, &'static [isize]) {
    static OFFSETS: [isize; LINE] = {
        let (mut offsets, mut index) = ([0; LINE], 0);
        while index < LINE {
            offsets[index] = (index * LINE) as isize;
            index += 1;
        }
        offsets
    };
    for (index, row) in rows.iter().enumerate() {
        // SAFETY: the row starts at an item, and `spare` has a line for each row of any step.
        unsafe { spare.add(index).write(source.padded_line(offset + row)) };
    }
    (spare.cast_const().cast(), &OFFSETS[..rows.len()])
}

/// Loads a step and transposes each of its tiles. For padded items, `spread` has the byte indices
/// and the bytes that a tile's row takes in the source.
#[inline(always)]
unsafe fn load<V: Vector, const SIDE: usize, const STEP: usize>(
    from: *const u8,
    rows: &[isize],
    spread: Option<(V, usize)>,
) -> Registers<V, SIDE> {
    // SAFETY: `rows` is a step high, and the caller has checked that each can be read.
    unsafe {
        let mut tiles = [[V::load([0; LINE].as_ptr()); SIDE]; LINE / LANE];
        unrolled!(group < if STEP == Step::Square as usize { V::LANES } else { 1 }, of 0 1 2 3 => {
            for (index, vector) in tiles[group].iter_mut().enumerate() {
                let row = |group| from.wrapping_offset(*rows.get_unchecked(group * SIDE + index));
                *vector = match (Step::ALL[STEP], spread) {
                    (Step::Tall, _) => V::load_lanes(row),
                    (_, None) => V::load(row(group)),
                    (Step::Square, Some((indices, _))) => V::load(row(group)).pick(indices),
                    (Step::Wide, Some((indices, bytes))) => {
                        V::load_lanes(|lane| row(0).add(lane * bytes)).pick(indices)
                    }
                };
            }
            transpose::<V, SIDE, SIDE>(&mut tiles[group], SIDE);
        });
        tiles
    }
}

/// Transposes `count` vectors with `SIDE` items to a lane. Each round zips the first half of them
/// with the second, and log2(`count`) rounds do it.
#[inline(always)]
unsafe fn transpose<V: Vector, const SIDE: usize, const MOST: usize>(
    vectors: &mut [V; MOST],
    count: usize,
) {
    for _ in 0..count.ilog2() {
        let before = *vectors;
        for index in 0..count / 2 {
            let (first, second) = (before[index], before[index + count / 2]);
            // SAFETY: a `V` exists, so the CPU has its instructions.
            (vectors[2 * index], vectors[2 * index + 1]) = unsafe {
                match const { LANE / SIDE } {
                    1 => first.zip::<1>(second),
                    2 => first.zip::<2>(second),
                    4 => first.zip::<4>(second),
                    8 => first.zip::<8>(second),
                    _ => first.zip_lanes(second),
                }
            };
        }
    }
}

#[derive(Clone, Copy)]
enum Store {
    Whole,
    Stream,
    /// Only this many bytes at the start of each column are stored.
    Start(usize),
}

/// Stores as many columns as there are: in order, unless the step is square.
#[inline(always)]
unsafe fn store<V: Vector, const SIDE: usize, const STEP: usize>(
    tiles: &Registers<V, SIDE>,
    to: *mut u8,
    columns: &[isize],
    pack: Option<V>,
    how: Store,
) {
    let (down, _) = const { Step::ALL[STEP].tiles(V::LANES) };
    macro_rules! put {
        ($vector:expr, $lane:ident, $index:ident) => {
            if let Some(&column) = columns.get($lane * SIDE + $index) {
                let (to, mut vector) = (to.offset(column), $vector);
                if let Some(indices) = pack {
                    vector = vector.pick(indices);
                }
                match (down > 1, how) {
                    (true, Store::Whole) => vector.store(to),
                    (true, Store::Stream) => vector.stream(to),
                    (true, Store::Start(bytes)) => vector.store_start(to, bytes),
                    (false, Store::Start(bytes)) => vector.store_lane_start($lane, to, bytes),
                    (false, _) => vector.store_lane($lane, to),
                }
            }
        };
    }
    // SAFETY: the caller has checked the room in every column, and the alignment to stream.
    unsafe {
        if STEP == Step::Square as usize {
            unrolled!(index < SIDE, of 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 => {
                let mut vectors = [tiles[0][index], tiles[1][index], tiles[2][index], tiles[3][index]];
                transpose::<V, 1, _>(&mut vectors, down);
                unrolled!(lane < V::LANES, of 0 1 2 3 => { put!(vectors[lane], lane, index) });
            });
        } else {
            unrolled!(lane < Step::ALL[STEP].tiles(V::LANES).1, of 0 1 2 3 => {
                unrolled!(index < SIDE, of 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 => {
                    put!(tiles[0][index], lane, index)
                });
            });
        }
    }
}
