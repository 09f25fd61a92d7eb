//! Converts a row of elements that is contiguous on both sides.
//!
//! A row is decoded to the arithmetic's type, with its scale and bias applied on the way, and then
//! encoded. The numbers between the two stay in the first-level cache, so each type needs one loop
//! for each direction, and not one for each other type. A pass that would change nothing is left out.

use std::hint::black_box;
use std::mem::MaybeUninit;

use super::codecs::{
    Float, SmallFloat, decode_bfloat16, decode_e8m0, encode_bfloat16, encode_e8m0,
};
use crate::conversion::round_to_odd;
use crate::cpu::simd::Vector;
use crate::{Conversion, Convert, Factor, Real, Specials};

/// The most elements in a row.
pub const ROW_LIMIT: usize = 2048;

/// The scale and the bias that change no number, not even the sign of a zero.
const NEUTRAL: [f64; 2] = [1.0, -0.0];

/// Where a row finds its scale, or its bias.
#[derive(Clone, Copy)]
pub enum RowFactor {
    /// The factor is a number, which the converter holds.
    Number,
    /// One factor at this address serves the whole row.
    Uniform(*const u8),
    /// The row has a factor for each element, with no gaps, from this address on.
    Each(*const u8),
}

#[derive(Clone, Copy)]
pub struct Converter {
    conversion: Conversion,
    /// Scale and bias, where they are numbers; else neutral.
    numbers: [f64; 2],
    has_factors: bool,
}

#[repr(align(64))]
struct Buffer<F>(MaybeUninit<[F; ROW_LIMIT]>);

impl Converter {
    pub fn new(convert: &Convert) -> Converter {
        let factors = [convert.scale, convert.bias];
        let numbers = [0, 1].map(|which| match factors[which] {
            Some(Factor::Number(number)) => number,
            _ => NEUTRAL[which],
        });
        let has_factors = factors.iter().any(Option::is_some);
        Converter { conversion: convert.conversion, numbers, has_factors }
    }

    /// Bytes in the arithmetic's type.
    pub fn factor_size(&self) -> usize {
        self.conversion.arithmetic().size()
    }

    /// Whether the conversion is from fp8 to a type of two bytes, which a [`super::Table`] can do.
    pub fn suits_table(&self) -> bool {
        let Conversion { from, to } = self.conversion;
        matches!(from, Real::Float(_)) && (from.size(), to.size()) == (1, 2)
    }

    /// # Safety
    /// The CPU has `V`, and `F` is the arithmetic's type. `from`, `to` and the factors are valid
    /// for `count` elements, at most `ROW_LIMIT`, and `to` is apart from the others.
    #[inline(always)]
    pub unsafe fn run<V: Vector, F: Float>(
        &self,
        mut from: *const u8,
        to: *mut u8,
        count: usize,
        factors: [RowFactor; 2],
    ) {
        let (mut source, target) = (self.conversion.from, self.conversion.to);
        let arithmetic = if size_of::<F>() == 4 { Real::FLOAT32 } else { Real::FLOAT64 };
        let (mut numbers, mut singles) =
            (Buffer::<F>(MaybeUninit::uninit()), Buffer::<f32>(MaybeUninit::uninit()));
        let (numbers, singles) =
            (numbers.0.as_mut_ptr().cast::<u8>(), singles.0.as_mut_ptr().cast::<u8>());
        // SAFETY: each pass reads `count` elements that the one before wrote, or the source's.
        unsafe {
            if let (Real::Int { bytes: 8, .. }, Real::Int { bytes: 8, .. }, false) =
                (source, target, self.has_factors)
            {
                // Only a change of sign can saturate.
                let saturated = if source.decode_integer(!0) < 0 { 0 } else { i64::MAX };
                return map(from, to, count, |bits: i64| {
                    if bits < 0 && source != target { saturated } else { bits }
                });
            }
            if source == Real::FLOAT16 {
                let is_last = target == Real::FLOAT32 && !self.has_factors;
                V::widen_halves(from, if is_last { to } else { singles }, count);
                if is_last {
                    return;
                }
                (source, from) = (Real::FLOAT32, singles);
            }
            if let (Real::Int { signed, bytes: 8 }, false) = (source, self.has_factors)
                && self.conversion.needs_exact_integers()
            {
                // An integer target is narrower here, so it saturates on all that gets rounded.
                map(from, numbers, count, |bits: i64| match signed && bits < 0 {
                    true => F::of(-round_to_odd(bits.unsigned_abs())),
                    false => F::of(round_to_odd(bits as u64)),
                });
                from = numbers;
            } else if self.has_factors || source != arithmetic || target == arithmetic {
                let decoded = if target == arithmetic { to } else { numbers };
                let uniform = |which: usize| match factors[which] {
                    RowFactor::Uniform(at) => at.cast::<F>().read_unaligned(),
                    _ => F::of(self.numbers[which]),
                };
                let (scale, bias) = (uniform(0), uniform(1));
                if let [RowFactor::Each(_), _] | [_, RowFactor::Each(_)] = factors {
                    decode::<F>(source, from, numbers, count, scale, F::of(NEUTRAL[1]));
                    apply_arrays(numbers, decoded, count, factors, bias);
                } else {
                    decode::<F>(source, from, decoded, count, scale, bias);
                }
                from = decoded;
            }
            if target != arithmetic {
                encode::<V, F>(target, from, to, count, singles);
            }
        }
    }
}

#[inline(always)]
unsafe fn map<A, B>(from: *const u8, to: *mut u8, count: usize, function: impl Fn(A) -> B) {
    for index in 0..count {
        // SAFETY: the caller's pointers are valid for `count` elements.
        unsafe {
            let value = function(from.cast::<A>().add(index).read_unaligned());
            to.cast::<B>().add(index).write_unaligned(value);
        }
    }
}

/// Decodes, scales and shifts a row of any type but float16.
#[inline(always)]
unsafe fn decode<F: Float>(
    real: Real,
    from: *const u8,
    to: *mut u8,
    count: usize,
    scale: F,
    bias: F,
) {
    macro_rules! each {
        (|$element:ident: $type:ty| $value:expr) => {
            map(
                from,
                to,
                count,
                #[inline(always)]
                |$element: $type| $value * scale + bias,
            )
        };
    }
    let is_wide = size_of::<F>() == 8;
    // SAFETY: the caller's pointers are valid for `count` elements of `real` and of `F`.
    unsafe {
        match real {
            Real::Bool => each!(|x: u8| F::from(f32::from(x != 0))),
            Real::Int { signed: false, bytes: 1 } => each!(|x: u8| F::from(x.into())),
            Real::Int { signed: true, bytes: 1 } => each!(|x: i8| F::from(x.into())),
            Real::Int { signed: false, bytes: 2 } => each!(|x: u16| F::from(x.into())),
            Real::Int { signed: true, bytes: 2 } => each!(|x: i16| F::from(x.into())),
            Real::FLOAT32 => each!(|x: f32| F::from(x)),
            Real::BFLOAT16 => each!(|x: u16| F::from(decode_bfloat16(x))),
            Real::Float(format) if format.specials == Specials::Unsigned => {
                each!(|x: u8| F::from(decode_e8m0(x)))
            }
            Real::Float(format) if format.saturates() => {
                let format = SmallFloat::new(format);
                each!(|x: u8| F::from(format.decode(x.into())))
            }
            _ if !is_wide => unreachable!("wider types have float64 arithmetic"),
            Real::Int { signed: false, bytes: 4 } => each!(|x: u32| F::of(x.into())),
            Real::Int { signed: true, bytes: 4 } => each!(|x: i32| F::of(x.into())),
            Real::Int { signed: false, .. } => each!(|x: u64| F::of(x as f64)),
            Real::Int { signed: true, .. } => each!(|x: i64| F::of(x as f64)),
            Real::Float(_) => each!(|x: f64| F::of(x)),
        }
    }
}

/// Multiplies by a scale that is an array, and then adds either kind of bias.
#[inline(always)]
unsafe fn apply_arrays<F: Float>(
    from: *const u8,
    to: *mut u8,
    count: usize,
    factors: [RowFactor; 2],
    bias: F,
) {
    // SAFETY: the caller's pointers are valid for `count` numbers.
    unsafe {
        let read = |at: *const u8, index: usize| at.cast::<F>().add(index).read_unaligned();
        macro_rules! each {
            (|$index:ident| $value:expr) => {
                for $index in 0..count {
                    to.cast::<F>().add($index).write_unaligned($value);
                }
            };
        }
        match factors {
            [RowFactor::Each(scales), RowFactor::Each(biases)] => {
                each!(|index| read(from, index) * read(scales, index) + read(biases, index))
            }
            [RowFactor::Each(scales), _] => {
                each!(|index| read(from, index) * read(scales, index) + bias)
            }
            [_, RowFactor::Each(biases)] => each!(|index| read(from, index) + read(biases, index)),
            _ => {}
        }
    }
}

/// Encodes a row to any type but `F`. `singles` has room for a row of float32. Unless `F` is
/// float32, what it holds is overwritten.
#[inline(always)]
unsafe fn encode<V: Vector, F: Float>(
    real: Real,
    from: *const u8,
    to: *mut u8,
    count: usize,
    singles: *mut u8,
) {
    macro_rules! each {
        (|$number:ident| $value:expr) => {
            map(
                from,
                to,
                count,
                #[inline(always)]
                |$number: F| $value,
            )
        };
    }
    macro_rules! integers {
        ($type:ty) => {{
            // With constant limits, the compiler turns the clamp into a far slower chain of masks.
            let range = black_box([<$type>::MIN, <$type>::MAX].map(|end| F::of(end.into())));
            each!(|x| x.saturated(range) as $type)
        }};
    }
    let is_wide = size_of::<F>() == 8;
    // SAFETY: the caller's pointers are valid for `count` elements of `F` and of `real`.
    unsafe {
        match real {
            Real::Bool => each!(|x| u8::from(x != F::of(0.0))),
            Real::Int { signed: false, bytes: 1 } => integers!(u8),
            Real::Int { signed: true, bytes: 1 } => integers!(i8),
            Real::Int { signed: false, bytes: 2 } => integers!(u16),
            Real::Int { signed: true, bytes: 2 } => integers!(i16),
            Real::FLOAT16 if is_wide => {
                map(from, singles, count, F::narrowed);
                V::narrow_to_halves(singles, to, count)
            }
            Real::FLOAT16 => V::narrow_to_halves(from, to, count),
            Real::BFLOAT16 => each!(|x| encode_bfloat16(x.narrowed())),
            Real::Float(format) if format.specials == Specials::Unsigned => {
                each!(|x| encode_e8m0(x.narrowed()))
            }
            Real::Float(format) if format.saturates() => {
                let format = SmallFloat::new(format);
                each!(|x| format.encode(x.narrowed()) as u8)
            }
            _ if !is_wide => unreachable!("wider types have float64 arithmetic"),
            Real::Int { signed: false, bytes: 4 } => integers!(u32),
            Real::Int { signed: true, bytes: 4 } => integers!(i32),
            Real::Int { signed: false, .. } => each!(|x| x.into().round_ties_even() as u64),
            Real::Int { signed: true, .. } => each!(|x| x.into().round_ties_even() as i64),
            Real::Float(_) => each!(|x| x.into() as f32),
        }
    }
}

/// Converts float16 to float32 where the instruction set cannot, and in rows shorter than a vector.
///
/// # Safety
/// The pointers are valid for `count` elements.
#[inline(always)]
pub unsafe fn widen_halves(from: *const u8, to: *mut u8, count: usize) {
    // SAFETY: the caller's condition.
    unsafe {
        map(
            from,
            to,
            count,
            #[inline(always)]
            |x: u16| HALF.decode(x.into()),
        )
    }
}

/// # Safety
/// As for [`widen_halves`], which this reverses.
#[inline(always)]
pub unsafe fn narrow_to_halves(from: *const u8, to: *mut u8, count: usize) {
    // SAFETY: the caller's condition.
    unsafe {
        map(
            from,
            to,
            count,
            #[inline(always)]
            |x: f32| HALF.encode(x) as u16,
        )
    }
}

const HALF: SmallFloat = match Real::FLOAT16 {
    Real::Float(format) => SmallFloat::new(format),
    _ => unreachable!(),
};
