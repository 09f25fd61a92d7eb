//! The types that conversions take, and what their bits mean.
//!
//! This is the definition, written to be read. The kernels of both devices are tested against it.

use anyhow::Result;

use crate::{DType, fail};

/// A type whose elements are single real numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Real {
    Bool,
    Int { signed: bool, bytes: u8 },
    Float(FloatFormat),
}

/// A binary floating-point format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FloatFormat {
    pub exponent_bits: u8,
    pub mantissa_bits: u8,
    pub exponent_bias: i16,
    pub specials: Specials,
}

/// Which codes of a format are not finite numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Specials {
    /// The highest exponent holds the infinities and the NaNs.
    Ieee,
    /// `fn`: the highest magnitude is NaN.
    Finite,
    /// `fnuz`: what would be negative zero is NaN.
    UnsignedZero,
    /// `fnu`: the highest code is NaN, and there is no sign, no zero and no subnormal.
    Unsigned,
}

impl Real {
    pub const FLOAT16: Real = Real::float(5, 10, 15, Specials::Ieee);
    pub const BFLOAT16: Real = Real::float(8, 7, 127, Specials::Ieee);
    pub const FLOAT32: Real = Real::float(8, 23, 127, Specials::Ieee);
    pub const FLOAT64: Real = Real::float(11, 52, 1023, Specials::Ieee);

    const fn float(exponent_bits: u8, mantissa_bits: u8, bias: i16, specials: Specials) -> Real {
        Real::Float(FloatFormat { exponent_bits, mantissa_bits, exponent_bias: bias, specials })
    }

    /// Refuses complex, packed and opaque types.
    pub fn of(dtype: DType) -> Result<Real> {
        let bytes = dtype.size() as u8;
        Ok(match dtype.name().unwrap_or_default() {
            "bool" => Real::Bool,
            "int8" | "int16" | "int32" | "int64" => Real::Int { signed: true, bytes },
            "uint8" | "uint16" | "uint32" | "uint64" => Real::Int { signed: false, bytes },
            "float16" => Real::FLOAT16,
            "bfloat16" => Real::BFLOAT16,
            "float32" => Real::FLOAT32,
            "float64" => Real::FLOAT64,
            "float8_e3m4" => Real::float(3, 4, 3, Specials::Ieee),
            "float8_e4m3" => Real::float(4, 3, 7, Specials::Ieee),
            "float8_e4m3b11fnuz" => Real::float(4, 3, 11, Specials::UnsignedZero),
            "float8_e4m3fn" => Real::float(4, 3, 7, Specials::Finite),
            "float8_e4m3fnuz" => Real::float(4, 3, 8, Specials::UnsignedZero),
            "float8_e5m2" => Real::float(5, 2, 15, Specials::Ieee),
            "float8_e5m2fnuz" => Real::float(5, 2, 16, Specials::UnsignedZero),
            "float8_e8m0fnu" => Real::float(8, 0, 127, Specials::Unsigned),
            _ => fail!(
                Type,
                "an element of {dtype} is not one real number, so it cannot be converted; \
                 use bool, an integer type, or a float of 8 to 64 bits"
            ),
        })
    }

    /// Bytes in one element.
    #[inline]
    pub fn size(self) -> usize {
        match self {
            Real::Bool => 1,
            Real::Int { bytes, .. } => bytes.into(),
            Real::Float(format) => (format.exponent_bits + format.mantissa_bits).div_ceil(8).into(),
        }
    }

    /// Whether it has more than float32's 24 bits of precision.
    #[inline]
    pub fn is_wide(self) -> bool {
        self.size() >= 4 && self != Real::FLOAT32
    }

    /// The lowest and the highest value of an integer type.
    pub fn integer_range(self) -> Option<(i128, i128)> {
        let Real::Int { signed, bytes } = self else { return None };
        let lowest = if signed { -1 << (8 * bytes - 1) } else { 0 };
        Some((lowest, lowest + (1 << (8 * bytes)) - 1))
    }

    /// The value of an integer type's element, whose bits are the low ones of `bits`.
    #[inline]
    pub fn decode_integer(self, bits: u64) -> i128 {
        let unused = 64 - 8 * self.size();
        match self {
            Real::Int { signed: true, .. } => ((bits << unused) as i64 >> unused).into(),
            _ => bits.into(),
        }
    }

    /// The bits of an integer type's element nearest to `value`. `None` for other types.
    pub fn encode_integer(self, value: i128) -> Option<u64> {
        let (lowest, highest) = self.integer_range()?;
        Some(value.clamp(lowest, highest) as u64 & u64::MAX >> (64 - 8 * self.size()))
    }

    /// The value of an element, whose bits are the low ones of `bits`. Only integers of more than
    /// 53 bits are rounded.
    pub fn decode(self, bits: u64) -> f64 {
        match self {
            Real::Bool => f64::from(bits != 0),
            Real::Int { .. } => self.decode_integer(bits) as f64,
            Real::FLOAT64 => f64::from_bits(bits),
            Real::Float(format) => format.decode(bits),
        }
    }

    /// The bits of the element nearest to `value`, or the even one of two. Integers and fp8
    /// saturate, and NaN is 0 in an integer. As in NumPy, all but zero is true.
    pub fn encode(self, value: f64) -> u64 {
        match self {
            Real::Bool => u64::from(value != 0.0),
            Real::FLOAT64 => value.to_bits(),
            Real::Float(format) => format.encode(value),
            Real::Int { .. } => self.encode_integer(value.round_ties_even() as i128).unwrap_or(0),
        }
    }
}

/// Two to a power that a normal float64 can have.
const fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

impl FloatFormat {
    /// The bit above the magnitude, which is the sign where there is one.
    #[inline]
    pub const fn sign_bit(self) -> u64 {
        1 << (self.exponent_bits + self.mantissa_bits)
    }

    /// The code of the largest finite value. Positive infinity, where there is one, is the next.
    #[inline]
    pub const fn largest(self) -> u64 {
        match self.specials {
            Specials::Ieee => self.sign_bit() - (1 << self.mantissa_bits) - 1,
            Specials::Finite | Specials::Unsigned => self.sign_bit() - 2,
            Specials::UnsignedZero => self.sign_bit() - 1,
        }
    }

    /// The code of a quiet NaN.
    #[inline]
    pub const fn nan(self) -> u64 {
        match self.specials {
            Specials::Ieee => self.largest() + 1 + (1 << (self.mantissa_bits - 1)),
            _ => self.largest() + 1,
        }
    }

    /// Whether too large a value becomes the largest finite one, as in fp8, and not infinity.
    #[inline]
    pub const fn saturates(self) -> bool {
        self.exponent_bits + self.mantissa_bits <= 8
    }

    fn decode(self, bits: u64) -> f64 {
        let (magnitude, is_negative) = (bits % self.sign_bit(), bits >= self.sign_bit());
        let one = 1 << self.mantissa_bits;
        let (exponent, mantissa) = ((magnitude / one) as i32, magnitude % one);
        let unit = |exponent: i32| {
            power_of_two(exponent - i32::from(self.exponent_bias) - i32::from(self.mantissa_bits))
        };
        let value = if self.specials == Specials::Ieee && magnitude == self.largest() + 1 {
            f64::INFINITY
        } else if magnitude > self.largest() || bits == self.nan() {
            f64::NAN
        } else if exponent == 0 && self.specials != Specials::Unsigned {
            mantissa as f64 * unit(1)
        } else {
            (one + mantissa) as f64 * unit(exponent)
        };
        if is_negative { -value } else { value }
    }

    fn encode(self, value: f64) -> u64 {
        if value.is_nan() {
            return self.nan();
        }
        let (bias, is_unsigned) =
            (i32::from(self.exponent_bias), self.specials == Specials::Unsigned);
        let magnitude = if is_unsigned { value.max(power_of_two(-bias)) } else { value.abs() };
        // Subnormal numbers are spaced as those of the lowest normal exponent are.
        let lowest = if is_unsigned { -bias } else { 1 - bias };
        let exponent = ((magnitude.to_bits() >> 52) as i32 - 1023).clamp(lowest, 256);
        let unit = power_of_two(exponent - i32::from(self.mantissa_bits));
        // The leading one of `units` adds 1 to the exponent's field, and a carry adds another.
        let units = (magnitude / unit).round_ties_even() as u32;
        let code = (i64::from(exponent + bias - 1) << self.mantissa_bits) + i64::from(units);
        let code = (code as u64).min(self.largest() + u64::from(!self.saturates()));
        let has_sign = !is_unsigned && (code != 0 || self.specials != Specials::UnsignedZero);
        if has_sign && value.is_sign_negative() { code | self.sign_bit() } else { code }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn real(name: &str) -> Real {
        Real::of(DType::parse(name).unwrap()).unwrap()
    }

    #[test]
    fn every_small_code_survives_a_round_trip() {
        for real in DType::named().flat_map(Real::of).filter(|real| real.size() <= 2) {
            let codes = if real == Real::Bool { 2 } else { 1 << (8 * real.size()) };
            for bits in (0..codes).filter(|&bits| real.decode(bits).is_finite()) {
                assert_eq!(real.encode(real.decode(bits)), bits, "{real:?}");
            }
        }
    }

    #[test]
    fn float32_is_rounded_as_the_hardware_does() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..100_000 {
            let near = f64::from(f32::from_bits(rng.u32(..))).to_bits();
            let value = f64::from_bits(near ^ rng.u64(..4) << 27 ^ rng.u64(..2));
            let rounded = Real::FLOAT32.decode(Real::FLOAT32.encode(value));
            assert!(value.is_nan() || rounded.to_bits() == f64::from(value as f32).to_bits());
        }
    }

    #[test]
    fn values_out_of_range_saturate_only_in_integers_and_fp8() {
        let infinity = f64::INFINITY;
        for (name, value, expected) in [
            ("float8_e4m3fn", infinity, 448.0),
            ("float8_e4m3fnuz", -1e9, -240.0),
            ("float8_e5m2", -infinity, -57344.0),
            ("float8_e3m4", 16.0, 15.5),
            ("float8_e8m0fnu", -1.0, 2f64.powi(-127)),
            ("float16", 65519.9, 65504.0),
            ("float16", 65520.0, infinity),
            ("bfloat16", -1e300, -infinity),
            ("int8", -infinity, -128.0),
            ("uint8", 254.5, 254.0),
            ("uint64", f64::NAN, 0.0),
        ] {
            assert_eq!(real(name).decode(real(name).encode(value)), expected, "{name}");
        }
    }
}
