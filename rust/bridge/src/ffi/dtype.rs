//! Element types, and single values of them.

use std::borrow::Cow;

use anyhow::Result;
use dlpark::ffi::DLDataTypeCode;
use hostline_runtime as runtime;
use hostline_runtime::{View, fail, require};

use super::cause::guard_brief;
use crate::CxxError;

pub use bridge::{DType, Scalar};

#[cxx::bridge(namespace = "hostline::bridge")]
mod bridge {
    #[derive(Clone, Copy, PartialEq)]
    struct DType {
        /// DLPack's type code.
        code: u8,
        /// Bytes in one element.
        size: u32,
    }

    /// One element. A dtype of size 0 stands for the zero of any type.
    struct Scalar {
        dtype: DType,
        bytes: [u8; 16],
    }

    extern "Rust" {
        /// Reads a name such as `float16`, or `V4` for an opaque element of four bytes.
        fn parse_dtype(name: &str) -> Result<DType>;
        fn dtype_name(dtype: DType) -> Result<String>;
    }
}

impl From<runtime::DType> for DType {
    fn from(dtype: runtime::DType) -> DType {
        let code = dtype.to_dlpack().map_or(DLDataTypeCode::OPAQUEHANDLE.0, |(code, ..)| code);
        DType { code, size: dtype.size() as u32 }
    }
}

impl DType {
    pub fn resolve(self) -> Result<runtime::DType> {
        let named = runtime::DType::named().find(|dtype| self == (*dtype).into());
        named.map_or_else(|| runtime::DType::parse(&format!("V{}", self.size)), Ok)
    }

    /// Refuses to treat the elements of `view` as this type unless that is their type.
    pub fn check_matches(self, view: &View) -> Result<()> {
        // The first comparison is quick. The second lets a C++ type with no dtype, such as `long
        // double`, match an array of opaque elements of its size.
        if self == view.dtype().into() || self.resolve()? == view.dtype() {
            return Ok(());
        }
        let asked = self.resolve()?;
        require!(
            !asked.is_opaque(),
            Type,
            "the C++ type has no dtype, so it counts as {asked}, but the array is {view}; give the \
             type its dtype with hostline::kDTypeOf"
        );
        fail!(
            Type,
            "the C++ type is {asked}, but the array is {view}; use a type that matches, or \
             reinterpret the array with View::view"
        );
    }
}

impl Scalar {
    /// Returns this value as the bytes of one element of `view`. A scalar of size 0 stands for
    /// zeros.
    pub fn element_of(&self, view: &View) -> Result<Cow<'_, [u8]>> {
        if self.dtype.size == 0 {
            return Ok(vec![0; view.dtype().size()].into());
        }
        self.dtype.check_matches(view)?;
        Ok(self.bytes[..view.dtype().size()].into())
    }
}

fn parse_dtype(name: &str) -> Result<DType, CxxError> {
    guard_brief("DType", || runtime::DType::parse(name).map(DType::from))
}

fn dtype_name(dtype: DType) -> Result<String, CxxError> {
    guard_brief("DType.name", || Ok(dtype.resolve()?.to_string()))
}
