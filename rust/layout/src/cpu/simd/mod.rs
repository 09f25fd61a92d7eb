//! The few vector operations that the kernels are written against, once for each instruction set.

// Every method of an instruction set wraps intrinsics whose conditions are those of its trait.
#![allow(unsafe_op_in_unsafe_fn)]

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use super::convert;
use super::run::run_blocks;
use super::task::Task;

/// Bytes in a lane, the part of a vector that cheap shuffles stay within.
pub const LANE: usize = 16;
/// Bytes in a cache line, and in the widest vector.
pub const LINE: usize = 64;
/// In a table of byte indices, this value marks a place that takes no byte.
pub const SKIP: u8 = 0x80;

/// A vector of one or more lanes.
///
/// Every method needs a CPU with the instruction set, and pointers that are valid for the bytes
/// that it moves. Only `stream` needs alignment.
pub trait Vector: Copy {
    const LANES: usize;
    const BYTES: usize = Self::LANES * LANE;
    type Window: Window;

    /// Runs `work` in a function of its own that is compiled for the instruction set. `work` and
    /// all that it calls must be `#[inline(always)]`.
    #[inline(never)]
    unsafe fn enabled(work: impl FnOnce()) {
        work()
    }

    unsafe fn load(from: *const u8) -> Self;
    unsafe fn store(self, to: *mut u8);

    /// Loads lane `i` from `lane(i)`. Vectors of several lanes replace this and `store_lane`.
    #[inline(always)]
    unsafe fn load_lanes(lane: impl Fn(usize) -> *const u8) -> Self {
        Self::load(lane(0))
    }

    #[inline(always)]
    unsafe fn store_lane(self, _lane: usize, to: *mut u8) {
        self.store(to)
    }

    /// Stores past the caches, at a multiple of `BYTES`. Other threads see it after `fence`.
    #[inline(always)]
    unsafe fn stream(self, to: *mut u8) {
        self.store(to)
    }

    #[inline(always)]
    unsafe fn fence() {}

    /// Stores the first `count` bytes, at least one, of a lane.
    #[inline(always)]
    unsafe fn store_lane_start(self, lane: usize, to: *mut u8, count: usize) {
        let mut bytes = [0; LANE];
        self.store_lane(lane, bytes.as_mut_ptr());
        move_short_outlined(bytes.as_ptr(), to, count)
    }

    /// Stores the first `count` bytes, at least one.
    #[inline(always)]
    unsafe fn store_start(self, to: *mut u8, count: usize) {
        let mut bytes = [0; LINE];
        self.store(bytes.as_mut_ptr());
        move_short_outlined(bytes.as_ptr(), to, count)
    }

    /// Stores the bytes whose bits are set in `mask`, and touches no others.
    #[inline(always)]
    unsafe fn store_masked(self, to: *mut u8, mut mask: u64) {
        let mut bytes = [0; LINE];
        self.store(bytes.as_mut_ptr());
        while mask != 0 {
            let byte = mask.trailing_zeros() as usize;
            to.add(byte).write(bytes[byte]);
            mask &= mask - 1;
        }
    }

    /// In each lane, alternates the `SIZE`-byte items of both: of their low halves, then of their
    /// high halves.
    unsafe fn zip<const SIZE: usize>(self, other: Self) -> (Self, Self);
    /// Alternates the whole lanes of both vectors, as `zip` alternates items.
    #[inline(always)]
    unsafe fn zip_lanes(self, other: Self) -> (Self, Self) {
        (self, other)
    }

    /// Takes the bytes of `other` where `mask` has 0xff, and keeps its own where that has 0.
    unsafe fn blend(self, other: Self, mask: Self) -> Self;
    /// Picks bytes by their index within each window. Places with `SKIP` are left for `merge`.
    unsafe fn pick(self, indices: Self) -> Self;

    /// Converts `count` float16 to float32.
    #[inline(always)]
    unsafe fn widen_halves(from: *const u8, to: *mut u8, count: usize) {
        convert::widen_halves(from, to, count)
    }

    /// Converts `count` float32 to the nearest float16.
    #[inline(always)]
    unsafe fn narrow_to_halves(from: *const u8, to: *mut u8, count: usize) {
        convert::narrow_to_halves(from, to, count)
    }

    /// Writes the table's entry for each of `count` codes.
    #[inline(always)]
    unsafe fn look_up(table: &convert::Table, from: *const u8, to: *mut u8, count: usize) {
        table.look_up(from, to, count)
    }

    /// Asks for the cache line at an address, which need not be valid.
    #[inline(always)]
    unsafe fn prefetch(_address: *const u8) {}
}

/// The widest vector in which any byte can move to any place. The conditions are [`Vector`]'s.
pub trait Window: Vector {
    /// Picks bytes of `other` into places that were skipped so far.
    unsafe fn merge(self, other: Self, indices: Self) -> Self;
}

/// Copies from `SIZE` to twice `SIZE` bytes as a head and a tail that may overlap.
#[inline(always)]
pub unsafe fn move_ends<const SIZE: usize>(from: *const u8, to: *mut u8, count: usize) {
    from.copy_to_nonoverlapping(to, SIZE);
    from.add(count - SIZE).copy_to_nonoverlapping(to.add(count - SIZE), SIZE);
}

/// Copies from 1 to `LINE` bytes.
#[inline(always)]
pub unsafe fn move_short(from: *const u8, to: *mut u8, count: usize) {
    match count {
        32.. => move_ends::<32>(from, to, count),
        16.. => move_ends::<16>(from, to, count),
        8.. => move_ends::<8>(from, to, count),
        4.. => move_ends::<4>(from, to, count),
        2.. => move_ends::<2>(from, to, count),
        _ => to.write(from.read()),
    }
}

/// This is [`move_short`] as a real call, which keeps loops small that are written out 64 times.
#[inline(never)]
unsafe fn move_short_outlined(from: *const u8, to: *mut u8, count: usize) {
    move_short(from, to, count)
}

/// An instruction set, as the planner and the settings see it.
#[derive(Debug)]
pub struct InstructionSet {
    pub name: &'static str,
    pub is_available: fn() -> bool,
    pub lanes: usize,
    /// Bytes in its [`Window`].
    pub window: usize,
    /// Rough cycles for one shuffle of bytes by a table.
    pub shuffle_cost: f32,
    /// Rough extra cycles for storing the start of a vector rather than all of it.
    pub partial_store_cost: f32,
    /// Rough extra cycles for storing any choice of a vector's bytes.
    pub masked_store_cost: f32,
    pub run_blocks: unsafe fn(&Task, std::ops::Range<usize>, *mut u8),
}

impl InstructionSet {
    pub(super) const fn of<V: Vector>(
        name: &'static str,
        [shuffle_cost, partial_store_cost, masked_store_cost]: [f32; 3],
        is_available: fn() -> bool,
    ) -> Self {
        let (lanes, window) = (V::LANES, V::Window::BYTES);
        Self {
            name,
            is_available,
            lanes,
            window,
            shuffle_cost,
            partial_store_cost,
            masked_store_cost,
            run_blocks: run_blocks::<V>,
        }
    }
}

/// These are the instruction sets of this architecture, fastest first.
pub static INSTRUCTION_SETS: &[InstructionSet] = &[
    #[cfg(target_arch = "x86_64")]
    InstructionSet::of::<x86::Avx512>("avx512", [1.0, 1.5, 1.0], x86::has_avx512),
    #[cfg(target_arch = "x86_64")]
    InstructionSet::of::<x86::Avx2>("avx2", [0.5, 8.0, 40.0], x86::has_avx2),
    #[cfg(target_arch = "aarch64")]
    InstructionSet::of::<neon::Neon>("neon", [0.5, 8.0, 40.0], || true),
    InstructionSet::of::<portable::Portable>("portable", [24.0, 8.0, 40.0], || true),
];
