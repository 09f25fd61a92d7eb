//! Converts fp8 to a type of two bytes by looking each code up, which is faster than decoding and
//! encoding it.

use super::row::{Converter, RowFactor};
use crate::cpu::simd::Vector;

const CODES: usize = 256;

/// What each one-byte code is converted to.
pub struct Table(pub [u16; CODES]);

impl Table {
    /// Has `converter` convert every code, so that the table gives exactly its results.
    ///
    /// # Safety
    /// The CPU has `V`. The converter [suits a table](Converter::suits_table), and has float32
    /// arithmetic.
    pub unsafe fn new<V: Vector>(converter: &Converter) -> Table {
        let codes: [u8; CODES] = std::array::from_fn(|code| code as u8);
        let mut table = Table([0; CODES]);
        let (from, to) = (codes.as_ptr(), table.0.as_mut_ptr().cast());
        // SAFETY: the caller's conditions, and both arrays have `CODES` elements.
        unsafe {
            V::enabled(
                #[inline(always)]
                || converter.run::<V, f32>(from, to, CODES, [RowFactor::Number; 2]),
            )
        };
        table
    }

    /// Looks up `count` codes one by one, where the instruction set has no faster way.
    ///
    /// # Safety
    /// The pointers are valid for `count` codes and for their results.
    #[inline(always)]
    pub unsafe fn look_up(&self, from: *const u8, to: *mut u8, count: usize) {
        for index in 0..count {
            // SAFETY: the caller's condition.
            unsafe {
                let result = self.0[usize::from(from.add(index).read())];
                to.cast::<u16>().add(index).write_unaligned(result);
            }
        }
    }
}
