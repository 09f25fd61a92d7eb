//! Spans, of which each thread has its own.

use std::cell::RefCell;
use std::sync::Arc;

use hostline_runtime as runtime;

#[cxx::bridge(namespace = "hostline::bridge")]
mod bridge {
    extern "Rust" {
        type Span;
        /// It ends when it is destroyed, on this thread and before the span around it.
        fn begin_span(name: &str) -> Box<Span>;
    }
}

thread_local!(static PATH: RefCell<Option<Arc<str>>> = const { RefCell::new(None) });

/// Returns the path of the innermost C++ span of this thread, or else that of its Python span.
pub fn current() -> Option<Arc<str>> {
    // The destructor of a static may call hostline when its thread's locals are gone.
    let own = PATH.try_with(|path| path.borrow().clone()).ok().flatten();
    own.or_else(crate::interpreter::current_span)
}

pub struct Span {
    _span: runtime::Span,
    outer: Option<Arc<str>>,
}

fn begin_span(name: &str) -> Box<Span> {
    let span = runtime::Span::begin(name, current().as_deref());
    let outer = PATH.try_with(|path| path.replace(Some(span.path().clone()))).ok().flatten();
    Box::new(Span { _span: span, outer })
}

impl Drop for Span {
    fn drop(&mut self) {
        _ = PATH.try_with(|path| path.replace(self.outer.take()));
    }
}
