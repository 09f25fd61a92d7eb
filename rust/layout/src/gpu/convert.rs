//! Describes a conversion's types, scale and bias to the kernels.

use anyhow::Result;

use super::params::{self, Format, Kind};
use super::plan::{Operation, Part};
use super::problem::Position;
use crate::{Conversion, Convert, Factor, Layout, Mapping, Real, Shape, Specials};

/// The scale and the bias of one slice.
#[derive(Clone)]
pub struct Factors {
    conversion: Conversion,
    each: [Term; 2],
}

#[derive(Clone)]
enum Term {
    Omitted,
    Number(f64),
    /// The factor is an array, which has been broadcast to the slice's shape.
    Array((Position, Layout)),
}

impl Factors {
    /// Describes the factors of a copy that moves `limit` slices of `shape` along `axis`.
    pub fn new(
        convert: &Convert,
        shape: &[usize],
        axis: Option<usize>,
        limit: usize,
    ) -> Result<Factors> {
        let mut whole = Shape::from_slice(shape);
        axis.inspect(|&axis| whole.insert(axis, limit));
        let term = |factor| {
            let array = match factor {
                None => return anyhow::Ok(Term::Omitted),
                Some(Factor::Number(value)) => return Ok(Term::Number(value)),
                Some(Factor::Array(typed)) => typed.array,
            };
            let layout = array.layout.broadcast_to(&whole)?;
            let step = axis.map_or(0, |axis| layout.strides()[axis] as usize);
            let layout = axis.map(|axis| layout.without_axis(axis)).unwrap_or(layout);
            Ok(Term::Array((Position { address: array.address.addr(), step }, layout)))
        };
        Ok(Factors {
            conversion: convert.conversion,
            each: [term(convert.scale)?, term(convert.bias)?],
        })
    }

    pub fn arrays(&mut self) -> impl Iterator<Item = &mut (Position, Layout)> {
        self.each.iter_mut().filter_map(|term| match term {
            Term::Array(array) => Some(array),
            _ => None,
        })
    }

    fn strides(&self) -> [Option<&[isize]>; 2] {
        self.each.each_ref().map(|term| match term {
            Term::Array((_, layout)) => Some(layout.strides()),
            _ => None,
        })
    }

    /// Whether the scale or the bias varies within the slice.
    pub fn vary(&self) -> bool {
        self.strides().into_iter().flatten().flatten().any(|&stride| stride != 0)
    }

    pub fn operation(&self) -> Operation {
        match (self.conversion.is_wide(), self.vary()) {
            (true, _) => Operation::ConvertWide,
            (false, true) => Operation::ConvertVarying,
            (false, false) => Operation::Convert,
        }
    }

    /// Builds the kernel's argument for one part of a slice's plan. `to` is the slice's
    /// destination.
    pub fn conversion(&self, to: &Layout, part: &Part) -> params::Conversion {
        let varying = self.vary().then(|| Mapping::with_factors(to, to, self.strides()));
        let Mapping { axes, scale_offset, bias_offset, .. } = varying.unwrap_or_default();
        let factor = |term: &Term, offset: isize, neutral: f64| match term {
            Term::Omitted => params::Factor { address: 0, stride: 0, value: neutral },
            &Term::Number(value) => params::Factor { address: 0, stride: 0, value },
            Term::Array((position, _)) => {
                let address = position.address.wrapping_add_signed(offset) as u64;
                params::Factor { address, stride: position.step as i64, value: neutral }
            }
        };
        let exact = matches!(self.each, [Term::Omitted, Term::Omitted])
            && self.conversion.needs_exact_integers();
        params::Conversion {
            from: format(self.conversion.from),
            to: format(self.conversion.to),
            scale: factor(&self.each[0], scale_offset, 1.0),
            // Adding positive zero would change a negative one.
            bias: factor(&self.each[1], bias_offset, -0.0),
            factors: axes.iter().map(|axis| (axis.extent, axis.scale, axis.bias, 0)).collect(),
            first: part.first as u32,
            varies: (!axes.is_empty()).into(),
            exact: exact.into(),
            aligned: part.problem.is_aligned().into(),
        }
    }
}

fn format(real: Real) -> Format {
    let plain = |kind| Format { kind, size: real.size() as u32, ..Format::default() };
    let float = match real {
        Real::Bool => return plain(Kind::Bool),
        Real::Int { signed, bytes } => {
            let (lowest, highest) = real.integer_range().expect("it is an integer");
            return Format {
                sign: u32::from(signed) << if bytes < 8 { 8 * bytes - 1 } else { 0 },
                low: lowest as f32,
                high: highest as f32,
                lowest: lowest as i64,
                highest: highest as u64,
                ..plain(Kind::Integer)
            };
        }
        Real::FLOAT64 => return plain(Kind::Double),
        Real::FLOAT32 => return plain(Kind::Single),
        Real::BFLOAT16 => return plain(Kind::Brain),
        Real::Float(float) => float,
    };
    let kind = match (float.exponent_bits, float.mantissa_bits, float.specials) {
        (_, _, Specials::Unsigned) => return plain(Kind::Exponent),
        (5, 10, _) => Kind::Half,
        (4, 3, Specials::Finite) => Kind::E4M3,
        (5, 2, Specials::Ieee) => Kind::E5M2,
        _ => Kind::Small,
    };
    let (bias, largest) = (i32::from(float.exponent_bias), float.largest());
    let power_of_two = |exponent: i32| f32::from_bits(((127 + exponent) as u32) << 23);
    Format {
        sign: float.sign_bit() as u32,
        shift: 23 - u32::from(float.mantissa_bits),
        largest: largest as u32,
        infinity: if float.specials == Specials::Ieee { largest as u32 + 1 } else { 0 },
        nan: float.nan() as u32,
        unit: power_of_two(127 - bias),
        inverse: power_of_two(bias - 127),
        smallest_normal: power_of_two(1 - bias),
        // Where it does not saturate, this is the value that infinity's code would have.
        high: if float.saturates() { real.decode(largest) as f32 } else { power_of_two(bias + 1) },
        ..plain(kind)
    }
}
