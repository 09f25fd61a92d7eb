//! Element types, strided layouts, and the copies between them. Knows neither devices nor Python.

mod cache;
mod conversion;
mod dtype;
pub mod error;
mod layout;
mod mapping;
mod overlap;
mod pair;
mod real;
mod views;

pub use cache::PlanCache;
pub use conversion::Conversion;
pub use dtype::DType;
pub use layout::{Layout, MAX_RANK, Shape, Strides, Tuple};
pub use mapping::{Axes, Axis, Mapping, Offsets};
pub use overlap::may_share_bytes;
pub use pair::{Array, Convert, Count, Factor, Pair, Selection, Side, Typed};
pub use real::{FloatFormat, Real, Specials};
pub use views::Part;

pub mod cpu;
pub mod gpu;
