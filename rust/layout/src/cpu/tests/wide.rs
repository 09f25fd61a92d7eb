//! Plain arrays as wide as AVX-512's vectors, so that every host tests the loops for four lanes.

// The conditions of each method are those of its trait.
#![allow(unsafe_op_in_unsafe_fn)]

use std::array;

use crate::cpu::simd::{InstructionSet, LANE, LINE, SKIP, Vector, Window};

pub static FOUR_LANES: InstructionSet =
    InstructionSet::of::<FourLanes>("four lanes", [1.0, 1.5, 1.0], || true);

#[derive(Clone, Copy)]
struct FourLanes([u8; LINE]);

impl FourLanes {
    /// Alternates the `size`-byte items of both within each `span`: low halves, then high halves.
    #[inline(never)]
    fn zip_within(self, other: Self, size: usize, span: usize) -> (Self, Self) {
        let half = |start: usize| {
            Self(array::from_fn(|byte| {
                let item = byte % span / size;
                [self, other][item % 2].0
                    [byte / span * span + start + item / 2 * size + byte % size]
            }))
        };
        (half(0), half(span / 2))
    }
}

impl Vector for FourLanes {
    const LANES: usize = 4;
    type Window = Self;

    unsafe fn load(from: *const u8) -> Self {
        from.cast::<Self>().read()
    }

    unsafe fn store(self, to: *mut u8) {
        to.cast::<Self>().write(self)
    }

    unsafe fn load_lanes(lane: impl Fn(usize) -> *const u8) -> Self {
        Self(array::from_fn(|byte| lane(byte / LANE).add(byte % LANE).read()))
    }

    unsafe fn store_lane(self, lane: usize, to: *mut u8) {
        to.copy_from(self.0[lane * LANE..].as_ptr(), LANE)
    }

    unsafe fn stream(self, to: *mut u8) {
        assert!(to.addr().is_multiple_of(LINE));
        self.store(to)
    }

    unsafe fn zip<const SIZE: usize>(self, other: Self) -> (Self, Self) {
        self.zip_within(other, SIZE, LANE)
    }

    unsafe fn zip_lanes(self, other: Self) -> (Self, Self) {
        self.zip_within(other, LANE, LINE)
    }

    #[inline(never)]
    unsafe fn blend(self, other: Self, mask: Self) -> Self {
        Self(array::from_fn(|byte| if mask.0[byte] == 0 { self.0[byte] } else { other.0[byte] }))
    }

    #[inline(never)]
    unsafe fn pick(self, indices: Self) -> Self {
        Self(indices.0.map(|index| self.0[usize::from(index) % LINE]))
    }
}

impl Window for FourLanes {
    unsafe fn merge(self, other: Self, indices: Self) -> Self {
        self.blend(other.pick(indices), Self(indices.0.map(|index| u8::from(index != SKIP))))
    }
}
