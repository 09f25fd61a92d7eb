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

    /// The definition: the destination's bits for a source element's. Which NaN a NaN becomes is
    /// not part of it. The thread must be in the default floating-point mode.
    pub fn apply(self, bits: u64, scale: Option<f64>, bias: Option<f64>) -> u64 {
        if let (Real::Int { .. }, None, None) = (self.from, scale, bias)
            && let Some(exact) = self.to.encode_integer(self.from.decode_integer(bits))
        {
            return exact;
        }
        let value = self.from.decode(bits);
        self.to.encode(if self.is_wide() {
            let product = scale.map_or(value, |scale| value * scale);
            bias.map_or(product, |bias| product + bias)
        } else {
            let product = scale.map_or(value as f32, |scale| value as f32 * scale as f32);
            bias.map_or(product, |bias| product + bias as f32).into()
        })
    }
}
