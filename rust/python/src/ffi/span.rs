//! Binds `span`. The current span is kept in a context variable, so that it follows asyncio's
//! tasks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use hostline_runtime::Span;
use hostline_runtime::threads::lock;

use crate::interpreter::hooks;
use crate::{Gil, Object, Raised, guard};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        type Object = crate::Object;
    }

    extern "Rust" {
        type PySpan;
        fn begin_span(name: &Object) -> Result<Box<PySpan>>;
        fn span_path(span: &PySpan) -> String;
        fn span_end(span: &PySpan, error: &Object);
    }
}

pub struct PySpan(Mutex<Option<Span>>);

/// Says whether any span has begun. Until then, calls and copies skip reading the context variable.
static IS_USED: AtomicBool = AtomicBool::new(false);

/// Returns the path of the span that the calling Python code is in.
#[inline]
pub fn current(gil: Gil) -> Result<Option<Arc<str>>> {
    if !IS_USED.load(Ordering::Relaxed) {
        return Ok(None);
    }
    let path = hooks::CURRENT_SPAN.get(gil)?.call(&[])?;
    path.optional().map(|path| path.as_str().map(Arc::from)).transpose()
}

fn begin_span(name: &Object) -> Result<Box<PySpan>, Raised> {
    guard("span", |gil| {
        let name = crate::interpreter::convert::text(name, "name")?;
        IS_USED.store(true, Ordering::Relaxed);
        Ok(Box::new(PySpan(Mutex::new(Some(Span::begin(name, current(gil)?.as_deref()))))))
    })
}

fn span_path(span: &PySpan) -> String {
    lock(&span.0).as_ref().map_or(String::new(), |span| span.path().to_string())
}

fn span_end(span: &PySpan, error: &Object) {
    let error = error.optional().map(Object::repr);
    if let Some(mut span) = lock(&span.0).take() {
        span.error = error;
    }
}
