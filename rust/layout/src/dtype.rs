//! Element types, by name and by DLPack code.

use std::fmt;

use anyhow::Result;

use crate::fail;

/// The type of an array's elements, in native byte order.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DType {
    code: u8,
    size: u32,
}

const OPAQUE: u8 = 3;
const COMPLEX: u8 = 5;
const FLOAT4: u8 = 17;

/// Name, DLPack type code, bytes.
const NAMED: &[(&str, u8, u32)] = &[
    ("bool", 6, 1),
    ("int8", 0, 1),
    ("int16", 0, 2),
    ("int32", 0, 4),
    ("int64", 0, 8),
    ("uint8", 1, 1),
    ("uint16", 1, 2),
    ("uint32", 1, 4),
    ("uint64", 1, 8),
    ("float16", 2, 2),
    ("float32", 2, 4),
    ("float64", 2, 8),
    ("bfloat16", 4, 2),
    ("complex32", 5, 4),
    ("complex64", 5, 8),
    ("complex128", 5, 16),
    ("float8_e3m4", 7, 1),
    ("float8_e4m3", 8, 1),
    ("float8_e4m3b11fnuz", 9, 1),
    ("float8_e4m3fn", 10, 1),
    ("float8_e4m3fnuz", 11, 1),
    ("float8_e5m2", 12, 1),
    ("float8_e5m2fnuz", 13, 1),
    ("float8_e8m0fnu", 14, 1),
    ("float4_e2m1fn_x2", FLOAT4, 1),
];

impl DType {
    pub const UINT8: DType = DType { code: 1, size: 1 };

    /// Every type that has a name.
    pub fn named() -> impl Iterator<Item = DType> {
        NAMED.iter().map(|&(_, code, size)| DType { code, size })
    }

    /// Reads a plain name (`float16`), or `V4` for an opaque element of four bytes.
    pub fn parse(name: &str) -> Result<DType> {
        if let Some(&(_, code, size)) = NAMED.iter().find(|entry| entry.0 == name) {
            return Ok(DType { code, size });
        }
        if let Some(size @ 1..) = name.strip_prefix('V').and_then(|size| size.parse().ok()) {
            return Ok(DType { code: OPAQUE, size });
        }
        let names: Vec<_> = NAMED.iter().map(|entry| entry.0).collect();
        fail!(Type, "unknown dtype {name:?}; use one of {}, or V<bytes>", names.join(", "))
    }

    pub fn from_dlpack(code: u8, bits: u8, lanes: u16) -> Result<DType> {
        let dtype = DType { code, size: u32::from(bits) * u32::from(lanes) / 8 };
        let known = dtype.name().is_some() || (dtype.is_opaque() && dtype.size > 0);
        if known && dtype.to_dlpack() == Some((code, bits, lanes)) {
            return Ok(dtype);
        }
        fail!(
            Type,
            "unsupported DLPack dtype (code {code}, {bits} bits, {lanes} lanes); \
             view the array as uint8"
        )
    }

    /// DLPack's code, bits and lanes; `None` for an opaque element too wide for it.
    pub fn to_dlpack(self) -> Option<(u8, u8, u16)> {
        match self.code {
            FLOAT4 => Some((FLOAT4, 4, 2)),
            code => Some((code, u8::try_from(self.size() * 8).ok()?, 1)),
        }
    }

    /// Bytes in one element.
    pub fn size(self) -> usize {
        self.size as usize
    }

    pub fn is_complex(self) -> bool {
        self.code == COMPLEX
    }

    pub fn is_opaque(self) -> bool {
        self.code == OPAQUE
    }

    /// The plain name; opaque types have none.
    pub fn name(self) -> Option<&'static str> {
        NAMED.iter().find(|entry| (entry.1, entry.2) == (self.code, self.size)).map(|entry| entry.0)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.write_str(name),
            None => write!(f, "V{}", self.size),
        }
    }
}

impl fmt::Debug for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
