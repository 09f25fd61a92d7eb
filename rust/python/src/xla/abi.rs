//! The part of XLA's foreign function interface that a handler needs: the leading fields of each
//! structure in version 0 of its C API. `tests/frameworks/test_xla_abi.py` checks it
//! against the header.

use std::ffi::{CString, c_char, c_int, c_void};
use std::{ptr, slice};

use anyhow::Result;
use hostline_runtime::{DType, fail, require};

const METADATA: c_int = 1;
const EXECUTE: c_int = 3;
const SCALAR: c_int = 3;
const TOKEN: c_int = 17;
const UINT64: c_int = 9;
/// The status that JAX gives the failures of its own callbacks.
const INTERNAL_ERROR: c_int = 13;

#[rustfmt::skip]
const DTYPES: &[(c_int, &str)] = &[
    (1, "bool"), (2, "int8"), (3, "int16"), (4, "int32"), (5, "int64"),
    (6, "uint8"), (7, "uint16"), (8, "uint32"), (9, "uint64"),
    (10, "float16"), (11, "float32"), (12, "float64"), (16, "bfloat16"),
    (15, "complex64"), (18, "complex128"),
    (19, "float8_e5m2"), (20, "float8_e4m3fn"), (23, "float8_e4m3b11fnuz"),
    (24, "float8_e5m2fnuz"), (25, "float8_e4m3fnuz"), (28, "float8_e4m3"),
    (29, "float8_e3m4"), (33, "float8_e8m0fnu"),
];

/// What every structure starts with.
#[derive(Clone, Copy)]
#[repr(C)]
struct Header {
    size: usize,
    extension: *mut Extension,
}

impl Header {
    fn of<T>() -> Header {
        Header { size: size_of::<T>(), extension: ptr::null_mut() }
    }
}

#[repr(C)]
struct Extension {
    size: usize,
    kind: c_int,
    next: *mut Extension,
    /// Only in the kind that asks for it.
    metadata: *mut Metadata,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Version(Header, c_int, c_int);

#[repr(C)]
struct Metadata {
    size: usize,
    version: Version,
    traits: u32,
}

#[repr(C)]
struct CreateError(Header, *const c_char, c_int);

#[repr(C)]
struct GetStream(Header, *mut c_void, usize);

#[repr(C)]
struct Api {
    header: Header,
    version: Version,
    internal: *const c_void,
    create_error: unsafe extern "C" fn(*mut CreateError) -> *mut c_void,
    unused: [*const c_void; 3],
    get_stream: unsafe extern "C" fn(*mut GetStream) -> *mut c_void,
}

#[repr(C)]
pub struct Buffer {
    header: Header,
    dtype: c_int,
    pub address: usize,
    rank: usize,
    extents: *const usize,
}

#[repr(C)]
struct Buffers {
    header: Header,
    count: usize,
    kinds: *const c_int,
    each: *const *const Buffer,
}

#[repr(C)]
struct Scalar(c_int, *const u64);

#[repr(C)]
struct Attributes {
    header: Header,
    count: usize,
    kinds: *const c_int,
    names: *const c_void,
    each: *const *const Scalar,
}

/// Only XLA makes one, and all that it points to is valid while the handler runs.
#[repr(C)]
pub struct CallFrame {
    header: Header,
    api: *const Api,
    context: *mut c_void,
    stage: c_int,
    args: Buffers,
    results: Buffers,
    attributes: Attributes,
}

/// # Safety
/// `first` points to `count` values, unless `count` is 0.
unsafe fn array<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(first, count) } }
}

impl CallFrame {
    /// Answers XLA's questions, or runs `execute`. Returns what a handler returns.
    pub fn handle(&self, execute: impl FnOnce() -> Result<(), String>) -> *mut c_void {
        // SAFETY: see the type. XLA copies an error's message.
        unsafe {
            let extension = self.header.extension;
            if !extension.is_null() && (*extension).kind == METADATA {
                // Minor versions only add to the fields that are used here.
                let metadata = &mut *(*extension).metadata;
                metadata.version = Version(Header::of::<Version>(), 0, (*self.api).version.2);
                metadata.traits = 0;
            } else if self.stage == EXECUTE
                && let Err(message) = execute()
            {
                let message = CString::new(message.replace('\0', "\\0")).unwrap_or_default();
                let header = Header::of::<CreateError>();
                let mut request = CreateError(header, message.as_ptr(), INTERNAL_ERROR);
                return ((*self.api).create_error)(&mut request);
            }
        }
        ptr::null_mut()
    }

    /// The one attribute, which says whose call this is.
    pub fn key(&self) -> Result<u64> {
        let Attributes { count, kinds, each, .. } = self.attributes;
        // SAFETY: see the type; each pointer is followed only once its kind is known.
        unsafe {
            let is_key = count == 1 && *kinds == SCALAR && (**each).0 == UINT64;
            require!(is_key, Value, "the custom call has no key; make it with hostline.jax");
            Ok((**each).1.read_unaligned())
        }
    }

    /// The `cudaStream_t` of a call on a GPU.
    pub fn stream(&self) -> Result<usize> {
        let mut request = GetStream(Header::of::<GetStream>(), self.context, 0);
        // SAFETY: see the type.
        let error = unsafe { ((*self.api).get_stream)(&mut request) };
        require!(error.is_null(), Runtime, "XLA gave the callback no stream");
        Ok(request.2)
    }

    pub fn args(&self) -> impl Iterator<Item = &Buffer> {
        self.args.without_tokens()
    }

    pub fn results(&self) -> impl Iterator<Item = &Buffer> {
        self.results.without_tokens()
    }
}

impl Buffers {
    fn without_tokens(&self) -> impl Iterator<Item = &Buffer> {
        // SAFETY: these lie in a frame, and a buffer is the only kind of argument or result.
        let all = unsafe { array(self.each, self.count).iter().map(|buffer| &**buffer) };
        all.filter(|buffer| buffer.dtype != TOKEN)
    }
}

impl Buffer {
    pub fn shape(&self) -> &[usize] {
        // SAFETY: this lies in a frame, and extents are not negative.
        unsafe { array(self.extents, self.rank) }
    }

    pub fn dtype(&self) -> Result<DType> {
        match DTYPES.iter().find(|(code, _)| *code == self.dtype) {
            Some((_, name)) => DType::parse(name),
            None => fail!(
                Type,
                "the elements of XLA's type {} are not a whole number of bytes; cast the array",
                self.dtype
            ),
        }
    }
}
