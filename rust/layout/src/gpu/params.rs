//! The kernels' arguments. `cpp/kernels/copy_params.cuh` has the same structs and constants, and
//! says what each field means.

pub const THREADS: u32 = 256;
/// The words in one task of a direct kernel.
pub const TASK_WORDS: usize = 4 * THREADS as usize;
pub const GROUP: usize = 4;
pub const VECTOR: usize = 16;
pub const SECTOR: usize = 32;
pub const TILE_BYTES: usize = 25088;
pub const MAX_ROWS: usize = THREADS as usize;
pub const MAX_PERIOD: usize = 384;
pub const MAX_GRID_RANK: usize = 24;
/// The most that a [`Divisor`] divides, and the most blocks in a grid.
pub const MAX_COUNT: usize = i32::MAX as usize;

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Divisor {
    pub value: u32,
    magic: u32,
    shift: u32,
}

impl Divisor {
    pub const fn new(value: usize) -> Divisor {
        assert!(value <= MAX_COUNT);
        let shift = value.next_power_of_two().ilog2();
        let magic = (1u64 << (31 + shift)).div_ceil(value as u64);
        Divisor { value: value as u32, magic: magic as u32, shift }
    }

    /// Returns the remainder, and leaves the quotient in `number`.
    pub fn take(&self, number: &mut u32) -> u32 {
        let whole = *number;
        *number = ((u64::from(2 * whole) * u64::from(self.magic)) >> (32 + self.shift)) as u32;
        whole - *number * self.value
    }
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Loop {
    pub extent: Divisor,
    pub shared: i32,
    pub src: i64,
    pub dst: i64,
}

impl Loop {
    pub const UNIT: Loop = Loop::new(1, 0, 0, 0);

    pub const fn new(extent: usize, src: isize, dst: isize, shared: isize) -> Loop {
        let extent = Divisor::new(extent);
        Loop { extent, shared: shared as i32, src: src as i64, dst: dst as i64 }
    }
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct LoopNest<const MAX_RANK: usize> {
    rank: u32,
    pub count: u32,
    loops: [Loop; MAX_RANK],
}

impl<const MAX_RANK: usize> LoopNest<MAX_RANK> {
    pub fn new() -> Self {
        LoopNest { rank: 1, count: 1, loops: [Loop::UNIT; MAX_RANK] }
    }

    /// Adds an axis outside the others, unless its extent is 1.
    pub fn push(&mut self, extent: usize, src: isize, dst: isize, shared: isize) {
        if extent > 1 {
            self.rank += u32::from(self.count > 1);
            self.loops[self.rank as usize - 1] = Loop::new(extent, src, dst, shared);
            self.count *= extent as u32;
        }
    }

    pub fn outermost(&self) -> &Loop {
        &self.loops[self.rank as usize - 1]
    }

    /// The size of the leading part of this value that a kernel reads.
    pub fn used_bytes(&self) -> usize {
        size_of::<Self>() - (MAX_RANK - self.rank as usize) * size_of::<Loop>()
    }

    /// The offsets in the destination and in shared memory of an index below `count`.
    pub fn locate(&self, mut index: u32) -> (i64, i32) {
        self.loops[..self.rank as usize].iter().fold((0, 0), |(dst, shared), it| {
            let steps = it.extent.take(&mut index);
            (dst + i64::from(steps) * it.dst, shared + steps as i32 * it.shared)
        })
    }
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Integers {
    pub address: u64,
    pub stride: i64,
    pub size: u32,
    pub is_signed: u32,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Side {
    pub address: u64,
    pub extent: i64,
    pub stride: i64,
    pub index: Integers,
    pub count: Integers,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Slices {
    pub src: Side,
    pub dst: Side,
    pub condition: Integers,
    pub status: u64,
    pub limit: i64,
    pub first: i64,
    pub span: Divisor,
    pub selected: u32,
    pub all: u32,
    pub inner: Divisor,
}

pub type DirectPlan = LoopNest<30>;

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Cut {
    pub tiles: Loop,
    pub src_back: i64,
    pub dst_back: i64,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct TilePlan {
    pub src_begin: i64,
    pub src_end: i64,
    pub tile_begin: i64,
    pub tile_end: i64,
    pub cuts: [Cut; 2],
    pub grid: LoopNest<MAX_GRID_RANK>,
    pub src_rows: LoopNest<8>,
    pub dst_rows: LoopNest<8>,
    pub dst_run: LoopNest<9>,
    pub src_run_begin: i32,
    pub src_run_bytes: u32,
    pub src_vectors: Divisor,
    pub swizzle_shift: u32,
    pub period: Divisor,
    pub period_shared: i32,
    pub lanes: Divisor,
    pub rows: Divisor,
    pub inner_stores: u32,
    pub outer_stores: u32,
    pub halo_cut: u32,
    pub step_bytes: u32,
    pub ragged: u32,
    pub elementwise: u32,
    pub dst_stride: i64,
    pub tiles: Divisor,
    pub unused: u32,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Job {
    pub slices: Slices,
    pub plan: u64,
    pub begin: u32,
    pub end: u32,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct BatchParams {
    pub jobs: u64,
    pub count: u32,
    pub tasks: u32,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(u32)]
pub enum Kind {
    #[default]
    Bool,
    Integer,
    Single,
    Double,
    Half,
    Brain,
    E4M3,
    E5M2,
    Small,
    Exponent,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Format {
    pub kind: Kind,
    pub size: u32,
    pub sign: u32,
    pub shift: u32,
    pub largest: u32,
    pub infinity: u32,
    pub nan: u32,
    pub unit: f32,
    pub inverse: f32,
    pub smallest_normal: f32,
    pub low: f32,
    pub high: f32,
    pub lowest: i64,
    pub highest: u64,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Factor {
    pub address: u64,
    pub stride: i64,
    pub value: f64,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Conversion {
    pub from: Format,
    pub to: Format,
    pub scale: Factor,
    pub bias: Factor,
    pub factors: LoopNest<30>,
    pub first: u32,
    pub varies: u32,
    pub exact: u32,
    pub aligned: u32,
}

const _: () = assert!(
    size_of::<Slices>() == 224
        && size_of::<DirectPlan>() == 968
        && size_of::<TilePlan>() == 1840
        && size_of::<Job>() == 240
        && size_of::<Conversion>() == 1160
);

/// A kernel's argument, or a part of one.
///
/// # Safety
/// The type has no padding, and its size is a multiple of 8, so parts can be laid end to end.
pub unsafe trait Argument: Sized {
    fn as_bytes(&self) -> &[u8] {
        // SAFETY: with no padding, every byte is initialised.
        unsafe { std::slice::from_raw_parts(std::ptr::from_ref(self).cast(), size_of::<Self>()) }
    }
}

// SAFETY: for this and the next five, the fields' sizes add up to the size asserted above.
unsafe impl Argument for Slices {}
// SAFETY: as above.
unsafe impl Argument for DirectPlan {}
// SAFETY: as above.
unsafe impl Argument for TilePlan {}
// SAFETY: as above.
unsafe impl Argument for Job {}
// SAFETY: as above.
unsafe impl Argument for Conversion {}
// SAFETY: as above.
unsafe impl Argument for BatchParams {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_divisor_is_exact_next_to_every_kind_of_multiple() {
        let near_powers = (1..31).flat_map(|bits| [(1 << bits) - 1, 1 << bits, (1 << bits) + 1]);
        for value in (1..2000).chain(near_powers).chain([MAX_COUNT]) {
            let top = MAX_COUNT / value * value;
            for number in [0, value - 1, value, top - 1, top, MAX_COUNT] {
                let mut quotient = number as u32;
                let remainder = Divisor::new(value).take(&mut quotient);
                assert_eq!(
                    (quotient as usize, remainder as usize),
                    (number / value, number % value)
                );
            }
        }
    }
}
