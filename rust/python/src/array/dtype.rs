//! Element types as Python spells them.

use anyhow::{Context, Result};
use hostline_runtime::{DType, Fault, Kind, fail};
use pyo3_ffi::{PyType_Check, PyUnicode_Check};

use crate::interpreter::cached::Cached;
use crate::{Gil, Object, imported, name};

/// Reads a name (`"float16"`, `"torch.float16"`, `"f2"`), or a NumPy, ml_dtypes or torch dtype.
pub fn parse(dtype: &Object) -> Result<DType> {
    let gil = dtype.gil();
    if dtype.passes(PyUnicode_Check) {
        return parse_name(gil, dtype.as_str()?);
    }
    if dtype.is_instance(imported!(gil, c"numpy", c"dtype")?) {
        return from_numpy(dtype);
    }
    let expected = "a name such as \"float16\", or a NumPy, ml_dtypes or torch dtype";
    if dtype.passes(PyType_Check) {
        let converted = imported!(gil, c"numpy", c"dtype")?.call(&[dtype]);
        return from_numpy(&converted.map_err(|_| dtype.wrong_type("dtype", expected))?);
    }
    // Other libraries' dtypes print as their names.
    let is_dtype = dtype.type_name().to_lowercase() == "dtype";
    if is_dtype {
        parse_name(gil, &dtype.to_text()?)
    } else {
        Err(dtype.wrong_type("dtype", expected))
    }
}

fn parse_name(gil: Gil, text: &str) -> Result<DType> {
    let text = text.trim();
    let (library, name) = text.rsplit_once('.').unwrap_or(("", text));
    // These differ from what NumPy calls by the same name, or NumPy lacks them.
    let name = match (library, name) {
        ("torch", "float") => "float32",
        ("torch", "int") => "int32",
        ("torch", "chalf") => "complex32",
        ("torch", "cfloat") => "complex64",
        ("" | "torch" | "numpy" | "np" | "ml_dtypes" | "cupy" | "jax.numpy" | "jnp", _) => name,
        _ => text,
    };
    DType::parse(name).or_else(|unknown| {
        match imported!(gil, c"numpy", c"dtype")?.call(&[&gil.str(name)?]) {
            Ok(dtype) => from_numpy(&dtype),
            Err(_) => Err(unknown),
        }
    })
}

/// The `numpy.dtype` of each named type, in the order of `DType::named`.
static DESCRIPTORS: [Cached; 32] = [const { Cached::new() }; 32];

/// The type of a `numpy.dtype`.
#[inline]
pub fn from_numpy(descriptor: &Object) -> Result<DType> {
    let is_it =
        |cached: &Cached| cached.get(descriptor.gil()).is_some_and(|known| known.is(descriptor));
    match DESCRIPTORS.iter().zip(DType::named()).find(|(cached, _)| is_it(cached)) {
        Some((_, dtype)) => Ok(dtype),
        None => describe(descriptor),
    }
}

#[cold]
fn describe(descriptor: &Object) -> Result<DType> {
    let has = |name| descriptor.getattr(name)?.is_true();
    let text = || descriptor.to_text().unwrap_or_default();
    if has(name!(c"hasobject"))? {
        fail!(Type, "dtype {} holds Python objects; convert the array to numbers", text());
    }
    if !has(name!(c"isnative"))? {
        fail!(
            Type,
            "dtype {} is not in this machine's byte order; convert the array with \
             x.astype(x.dtype.newbyteorder(\"=\"))",
            text()
        );
    }
    let size: usize = descriptor.getattr(name!(c"itemsize"))?.to_int("itemsize")?;
    let name = descriptor.getattr(name!(c"name"))?;
    let is_plain = descriptor.getattr(name!(c"names"))?.is_none() && !has(name!(c"subdtype"))?;
    if name.as_str()?.starts_with("void") && is_plain {
        return DType::parse(&format!("V{size}"));
    }
    let Ok(dtype) = DType::parse(name.as_str()?) else {
        fail!(Type, "dtype {} is not supported; view its bytes with x.view(\"V{size}\")", text());
    };
    // The next array of this type is recognised by its descriptor's address.
    to_numpy(descriptor.gil(), dtype).map(|_| dtype)
}

/// The `numpy.dtype` that arrays of this type have: `uint8` for packed fp4.
#[inline]
pub fn to_numpy(gil: Gil, dtype: DType) -> Result<Object> {
    let Some(index) = DType::named().position(|named| named == dtype) else {
        return opaque(gil, dtype);
    };
    let cached = &DESCRIPTORS[index];
    match cached.get(gil) {
        Some(descriptor) => Ok(descriptor.clone()),
        None => match find_descriptor(gil, dtype)? {
            Some(descriptor) => cached.get_or_make(gil, || Ok(descriptor)).cloned(),
            None if dtype.size() == 1 => to_numpy(gil, DType::UINT8),
            None => opaque(gil, dtype),
        },
    }
}

fn opaque(gil: Gil, dtype: DType) -> Result<Object> {
    let name = gil.str(&format!("V{}", dtype.size()))?;
    let message = format!("NumPy has no dtype for {dtype}; use a smaller element");
    imported!(gil, c"numpy", c"dtype")?.call(&[&name]).context(Fault { kind: Kind::Type, message })
}

#[cold]
fn find_descriptor(gil: Gil, dtype: DType) -> Result<Option<Object>> {
    let (make, name) = (imported!(gil, c"numpy", c"dtype")?, gil.str(&dtype.to_string())?);
    if let Ok(descriptor) = make.call(&[&name]) {
        return Ok(Some(descriptor));
    }
    gil.import(c"ml_dtypes")?.find_attr(&name)?.map(|scalar| make.call(&[&scalar])).transpose()
}

/// The value of `BufferView.dtype`: a `numpy.dtype` if NumPy has exactly this type, else its name.
pub fn to_public(gil: Gil, dtype: DType) -> Result<Object> {
    if dtype.is_opaque() {
        return gil.str(&dtype.to_string());
    }
    let descriptor = to_numpy(gil, dtype)?;
    if from_numpy(&descriptor)? == dtype { Ok(descriptor) } else { gil.str(&dtype.to_string()) }
}
