//! How errors cross cxx, which carries only their text and aborts on a panic.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use hostline_layout::error::Kind;

use crate::ffi::error::ErrorKind;

/// Holds an error as text that starts with its kind. C++ catches it as `rust::Error`, and
/// `describe_error` takes the text apart again.
#[derive(Debug)]
pub struct CxxError(String);

impl fmt::Display for CxxError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl CxxError {
    pub(crate) fn describing(error: &anyhow::Error) -> CxxError {
        let kind = Kind::of(error);
        let code = if let Kind::Device(code) = kind { code } else { 0 };
        CxxError(format!("[{} {code}] {error:#}", ErrorKind::from(kind).repr))
    }

    /// Splits the text of a `CxxError` into the kind, the driver's code and the message.
    pub(crate) fn parse(text: &str) -> Option<(ErrorKind, i32, &str)> {
        let (tag, message) = text.strip_prefix('[')?.split_once("] ")?;
        let (kind, code) = tag.split_once(' ')?;
        Some((ErrorKind { repr: kind.parse().ok()? }, code.parse().ok()?, message))
    }
}

/// Turns a panic in `body` into an error.
#[inline]
pub fn catch_panic<T>(body: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Kind::Runtime.error(format_args!("internal error ({text}); please report it")))
    })
}

/// Puts `operation` at the start of the error's message, unless the message already names it there.
#[cold]
pub fn in_operation(operation: &'static str, error: anyhow::Error) -> anyhow::Error {
    let name = operation.rsplit('.').next().unwrap_or(operation);
    let named = error.to_string().split_once(':').is_some_and(|(start, _)| start.ends_with(name));
    if named { error } else { error.context(operation) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ffi::cause::guard;

    #[test]
    fn kind_and_code_survive_as_text() {
        let failure = guard::<()>("copy", || Err(Kind::Device(700).error("[1 2] bad address")));
        assert_eq!(
            CxxError::parse(&failure.unwrap_err().to_string()),
            Some((ErrorKind::Device, 700, "copy: [1 2] bad address"))
        );
    }

    #[test]
    fn a_panic_becomes_an_error() {
        let text = guard::<()>("copy", || panic!("{} is odd", 3)).unwrap_err().to_string();
        let message = "copy: internal error (3 is odd); please report it";
        assert_eq!(CxxError::parse(&text), Some((ErrorKind::Runtime, 0, message)));
    }
}
