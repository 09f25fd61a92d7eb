//! What `dst = src * scale + bias` is for one element.

use anyhow::Result;

use crate::real::Specials;
use crate::{DType, Real};

/// The element types on the two sides of a conversion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conversion {
    pub from: Real,
    pub to: Real,
}

impl Conversion {
    /// Refuses types that are not [`Real`].
    pub fn new(from: DType, to: DType) -> Result<Conversion> {
        Ok(Conversion { from: Real::of(from)?, to: Real::of(to)? })
    }

    /// Whether the arithmetic is float64, and not float32.
    #[inline]
    pub fn is_wide(self) -> bool {
        self.from.is_wide() || self.to.is_wide()
    }

    /// The type of the arithmetic, to which scale and bias are rounded.
    pub fn arithmetic(self) -> Real {
        if self.is_wide() { Real::FLOAT64 } else { Real::FLOAT32 }
    }

    /// Whether a plain copy gives the same values, where there is no scale and no bias. It does
    /// not for an fp8 type with infinities, which saturate.
    pub fn is_identity(self) -> bool {
        self.from == self.to
            && match self.to {
                Real::Float(format) => !(format.saturates() && format.specials == Specials::Ieee),
                Real::Int { .. } => true,
                Real::Bool => false,
            }
    }

    /// Whether the source is an integer that must not become the nearest float64 on its way, where
    /// there is no scale and no bias. That would lose digits, or round the integer twice.
    #[inline]
    pub fn needs_exact_integers(self) -> bool {
        matches!(self.from, Real::Int { .. }) && self.to != Real::FLOAT64
    }

    /// The definition: the destination's bits for a source element's. Which NaN a NaN becomes is
    /// not part of it. The thread must be in the default floating-point mode.
    pub fn apply(self, bits: u64, scale: Option<f64>, bias: Option<f64>) -> u64 {
        let mut value = self.from.decode(bits);
        if scale.is_none() && bias.is_none() && self.needs_exact_integers() {
            let integer = self.from.decode_integer(bits);
            if let Some(exact) = self.to.encode_integer(integer) {
                return exact;
            }
            value = round_to_odd(integer.unsigned_abs() as u64).copysign(value);
        }
        self.to.encode(if self.is_wide() {
            let product = scale.map_or(value, |scale| value * scale);
            bias.map_or(product, |bias| product + bias)
        } else {
            let product = scale.map_or(value as f32, |scale| value as f32 * scale as f32);
            bias.map_or(product, |bias| product + bias as f32).into()
        })
    }
}

/// Gives a float64 that any narrower float rounds as it would round the integer itself.
///
/// An integer of more than 53 bits loses its low 11. If any of those was set, the lowest bit that
/// stays is set too, so that the result never looks like a tie when the integer was none.
#[inline(always)]
pub(crate) fn round_to_odd(integer: u64) -> f64 {
    const LOW_BITS: u64 = (1 << 11) - 1;
    let shortened = (integer | ((integer & LOW_BITS) + LOW_BITS)) & !LOW_BITS;
    (if integer >> 53 == 0 { integer } else { shortened }) as f64
}
