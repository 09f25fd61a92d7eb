//! The kind of an error, for the C++ code that catches it.

use hostline_layout::error::Kind;

use crate::CxxError;

pub use bridge::{ErrorInfo, ErrorKind};

#[cxx::bridge(namespace = "hostline::bridge")]
mod bridge {
    #[derive(Debug)]
    enum ErrorKind {
        Type,
        Value,
        Index,
        Buffer,
        Memory,
        Timeout,
        Interrupted,
        Device,
        Callback,
        CallbackTimeout,
        Semaphore,
        Runtime,
    }

    struct ErrorInfo {
        kind: ErrorKind,
        /// The driver's code for an error of kind `Device`, else 0.
        code: i32,
        message: String,
    }

    extern "Rust" {
        /// Takes apart the `what()` of a `rust::Error`.
        fn describe_error(what: &str) -> ErrorInfo;
    }
}

pub fn describe_error(what: &str) -> ErrorInfo {
    let (kind, code, message) = CxxError::parse(what).unwrap_or((ErrorKind::Runtime, 0, what));
    ErrorInfo { kind, code, message: message.to_owned() }
}

impl From<Kind> for ErrorKind {
    fn from(kind: Kind) -> ErrorKind {
        match kind {
            Kind::Type => ErrorKind::Type,
            Kind::Value => ErrorKind::Value,
            Kind::Index => ErrorKind::Index,
            Kind::Buffer => ErrorKind::Buffer,
            Kind::Memory => ErrorKind::Memory,
            Kind::Timeout => ErrorKind::Timeout,
            Kind::Interrupted => ErrorKind::Interrupted,
            Kind::Device(_) => ErrorKind::Device,
            Kind::Callback => ErrorKind::Callback,
            Kind::CallbackTimeout => ErrorKind::CallbackTimeout,
            Kind::Semaphore => ErrorKind::Semaphore,
            Kind::Runtime => ErrorKind::Runtime,
        }
    }
}
