//! One element to and from float32, without branches, so that the compiler vectorises loops over
//! them for every instruction set. They give what [`crate::Real`] defines.

use crate::{FloatFormat, Specials};

const INFINITY: u32 = f32::INFINITY.to_bits();
const MAGNITUDE: u32 = u32::MAX >> 1;

/// A signed format with fewer exponent bits than float32: float16, and all fp8 but e8m0.
#[derive(Clone, Copy)]
pub struct SmallFloat {
    /// How far its mantissa's last bit, and its sign, are below float32's.
    mantissa_shift: u32,
    sign_shift: u32,
    /// Added to a shifted code, it gives a normal number float32's exponent bias.
    rebias: u32,
    largest: u32,
    /// The code of infinity, or a code that never occurs if the format has none.
    infinity: u32,
    nan: u32,
    /// The bits of the float32 to which magnitudes are clamped.
    ceiling: u32,
    /// The part of `encode`'s offset that is the same for every exponent.
    offset_base: u32,
    /// The lowest code that can have a sign.
    first_signed: u32,
}

impl SmallFloat {
    #[inline(always)]
    pub const fn new(format: FloatFormat) -> SmallFloat {
        let (mantissa_shift, largest) = (23 - format.mantissa_bits as u32, format.largest() as u32);
        let rebias = (127 - format.exponent_bias as u32) << 23;
        SmallFloat {
            mantissa_shift,
            sign_shift: 31 - format.sign_bit().ilog2(),
            rebias,
            largest,
            infinity: if matches!(format.specials, Specials::Ieee) {
                largest + 1
            } else {
                u32::MAX
            },
            nan: format.nan() as u32,
            ceiling: ((largest + !format.saturates() as u32) << mantissa_shift) + rebias,
            offset_base: (mantissa_shift << 23) - ((rebias + (1 << 23)) >> mantissa_shift),
            first_signed: matches!(format.specials, Specials::UnsignedZero) as u32,
        }
    }

    #[inline(always)]
    fn smallest_normal(self) -> u32 {
        self.rebias + (1 << 23)
    }

    #[inline(always)]
    pub fn decode(self, code: u32) -> f32 {
        let magnitude = code & MAGNITUDE >> self.sign_shift;
        let normal = (magnitude << self.mantissa_shift) + self.rebias;
        // Read as a normal number, a subnormal one is halved, and has gained a leading one.
        let subnormal = f32::from_bits(normal + (1 << 23)) - f32::from_bits(self.smallest_normal());
        let bits = if normal < self.smallest_normal() { subnormal.to_bits() } else { normal };
        let is_nan = (magnitude > self.largest) | (code == self.nan);
        let bits = if is_nan { f32::NAN.to_bits() } else { bits };
        let bits = if magnitude == self.infinity { INFINITY } else { bits };
        f32::from_bits(bits | code << self.sign_shift & !MAGNITUDE)
    }

    #[inline(always)]
    pub fn encode(self, value: f32) -> u32 {
        let (bits, shift) = (value.to_bits(), self.mantissa_shift);
        let magnitude = (bits & MAGNITUDE).min(self.ceiling);
        // Adding `offset` does the rounding, since its last bit is worth one step of the format.
        // The low bits of `offset` hold the code's exponent, so the sum's low bits are the whole code.
        let exponent = (magnitude & INFINITY).max(self.smallest_normal());
        let offset = exponent + (exponent >> shift) + self.offset_base;
        let code = (f32::from_bits(magnitude) + f32::from_bits(offset)).to_bits() & 0xffff;
        // The difference is negative, and so keeps the sign bit, for the codes that can have one.
        let sign = ((self.first_signed as i32 - 1 - code as i32) as u32) & bits & !MAGNITUDE;
        if value.is_nan() { self.nan } else { code | sign >> self.sign_shift }
    }
}

#[inline(always)]
pub fn decode_bfloat16(code: u16) -> f32 {
    f32::from_bits(u32::from(code) << 16)
}

#[inline(always)]
pub fn encode_bfloat16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    (if value.is_nan() { bits | 0x40_0000 } else { rounded } >> 16) as u16
}

/// The lowest value of e8m0, which is subnormal in float32.
const LOWEST_E8M0: u32 = 1 << 22;

#[inline(always)]
pub fn decode_e8m0(code: u8) -> f32 {
    if code == u8::MAX {
        f32::NAN
    } else {
        f32::from_bits((u32::from(code) << 23).max(LOWEST_E8M0))
    }
}

#[inline(always)]
pub fn encode_e8m0(value: f32) -> u8 {
    let bits = (value.to_bits() as i32).clamp(0, 254 << 23) as u32;
    let code = if bits < LOWEST_E8M0 * 3 / 2 { 0 } else { (bits + (1 << 22)) >> 23 };
    (if value.is_nan() { 255 } else { code }) as u8
}

/// float32 or float64.
pub trait Float:
    Copy
    + PartialOrd
    + From<f32>
    + Into<f64>
    + std::ops::Mul<Output = Self>
    + std::ops::Add<Output = Self>
{
    /// Rounds to nearest.
    fn of(value: f64) -> Self;
    /// A float32 that any narrower format rounds as it would round this.
    fn narrowed(self) -> f32;
    /// The low bits of the nearest integer, which is within the type's precision.
    fn integer_bits(self) -> u32;

    /// The bits of the nearest integer from `lowest` to `highest`, or 0 for NaN.
    #[inline(always)]
    #[expect(clippy::eq_op, reason = "only NaN differs from itself")]
    fn saturated(self, [lowest, highest]: [Self; 2]) -> u32 {
        let value = if self == self { self } else { Self::of(0.0) };
        let value = if value < lowest { lowest } else { value };
        (if value > highest { highest } else { value }).integer_bits()
    }
}

impl Float for f32 {
    #[inline(always)]
    fn of(value: f64) -> f32 {
        value as f32
    }

    #[inline(always)]
    fn narrowed(self) -> f32 {
        self
    }

    #[inline(always)]
    fn integer_bits(self) -> u32 {
        (self + (3 << 22) as f32).to_bits()
    }
}

impl Float for f64 {
    #[inline(always)]
    fn of(value: f64) -> f64 {
        value
    }

    /// Rounds to odd: towards zero, with the last bit set if anything was lost.
    #[inline(always)]
    fn narrowed(self) -> f32 {
        let nearest = self as f32;
        let (was_raised, was_lowered) =
            (f64::from(nearest).abs() > self.abs(), f64::from(nearest).abs() < self.abs());
        f32::from_bits(
            (nearest.to_bits() - u32::from(was_raised)) | u32::from(was_raised | was_lowered),
        )
    }

    #[inline(always)]
    fn integer_bits(self) -> u32 {
        (self + (3u64 << 51) as f64).to_bits() as u32
    }
}
