//! The user's own names for stretches of the program, in traces and for NVTX's tools.

use std::sync::{Arc, LazyLock};
use std::thread::{self, ThreadId};
use std::time::Instant;

use super::{Label, Track};

/// An NVTX range, which ends when it is dropped on the thread where it began.
pub(crate) struct Range(ThreadId);

impl Range {
    /// Begins a range. Returns `None` unless a tool such as Nsight is listening.
    #[inline]
    pub fn begin(name: &str) -> Option<Range> {
        // NVTX finds its tool through this variable. With no tool, copying the name would be wasted.
        static HAS_TOOL: LazyLock<bool> =
            LazyLock::new(|| std::env::var_os("NVTX_INJECTION64_PATH").is_some());
        HAS_TOOL.then(|| {
            nvtx::range_push!("{}", name.replace('\0', "\\0"));
            Range(thread::current().id())
        })
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        if self.0 == thread::current().id() {
            nvtx::range_pop!();
        }
    }
}

/// A named stretch of the host's time, until it is dropped. It is in every trace that is open then.
pub struct Span {
    name: Arc<str>,
    path: Arc<str>,
    start: Instant,
    /// The error that ended the span, if one did.
    pub error: Option<String>,
    _range: Option<Range>,
}

impl Span {
    /// `outer` is the path of the span around it.
    pub fn begin(name: &str, outer: Option<&str>) -> Span {
        let name = Arc::<str>::from(name);
        let path = outer.map_or_else(|| name.clone(), |outer| format!("{outer}/{name}").into());
        Span { _range: Range::begin(&name), name, path, start: Instant::now(), error: None }
    }

    /// The names from the outermost span down to this one. Work queued in the span is given them.
    pub fn path(&self) -> &Arc<str> {
        &self.path
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        for session in super::all_sessions() {
            let label = Label::new("span", &self.name).with_error(self.error.as_ref());
            session.open(Track::Spans).close(label, self.start, Instant::now());
        }
    }
}

/// The words that an error message adds for work that was queued inside `span`.
pub(crate) fn in_span(path: Option<&Arc<str>>) -> String {
    path.map_or(String::new(), |path| format!(" (in the span {path})"))
}
