"""tools/check_module_order.py, on a small crate with one line added."""

import importlib
from pathlib import Path

import pytest

CRATE = {
    "lib.rs": """//! threads ← backend
        //! ← stream
        pub use stream::{Stream, inner::{self, Queue as Line}};
        pub use threads::Deadline;
        pub use other_crate::Layout;""",
    "threads/mod.rs": "use crate::Layout;",
    "threads/pool.rs": "use super::Deadline;",
    "backend/mod.rs": "mod cuda; const DRIVERS: [Open; 2] = [cpu::open, cuda::open];",
    "backend/cpu.rs": "use crate::{Deadline, threads::pool};",
    "backend/cuda/mod.rs": "use cudarc::driver; pub struct Context;",
    "stream.rs": "use crate::backend::{self, cpu}; #[macro_export] macro_rules! queue {}",
}


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")

    def check(file, line):
        for name, text in (CRATE | {file: f"{CRATE.get(file, '')}\n{line}"}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text, "utf-8")
        status = importlib.import_module("check_module_order").main(tmp_path)
        complaints = capsys.readouterr().err
        assert status == bool(complaints)
        return complaints

    return check


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("threads/mod.rs", '// crate::stream\n/* cudarc::x */ let a = (\'"\', "crate::Stream");'),
        ("threads/mod.rs", 'fn f<\'a>(x: &\'a str) { r#"" crate::Stream "#; }'),
        ("threads/mod.rs", "mod tests { use super::*; use super::stream; }"),
        ("stream.rs", "error.downcast_ref::<Fault>();"),
        ("backend/cuda/mod.rs", "use crate::backend::cuda::Context;"),
    ],
)
def test_what_is_in_order_passes(check, file, line):
    assert check(file, line) == ""


@pytest.mark.parametrize(
    ("file", "line", "complaint"),
    [
        ("threads/mod.rs", "use crate::stream::Stream;", "threads uses stream::Stream"),
        ("threads/mod.rs", "fn f() { super::backend::open::<T>() }", "uses backend::open"),
        ("threads/pool.rs", "mod tests { use super::super::super::stream; }", "uses stream"),
        ("backend/cpu.rs", "use crate::{Layout, threads::{a, b}, stream::{c},};", "uses stream::c"),
        ("backend/cpu.rs", "fn f(_: &crate::Stream) {}", "backend uses stream::Stream"),
        ("backend/cpu.rs", "use crate::{Line as L};", "uses stream::inner::Queue"),
        ("backend/cpu.rs", "macro_rules! m { () => { $crate::inner::f() } }", "stream::inner::f"),
        ("backend/cpu.rs", "crate::queue!();", "uses stream::queue"),
        ("threads/mod.rs", "use super::*;", "a glob"),
        ("stream.rs", "use cudarc::driver::sys;", "may name cudarc"),
        ("stream.rs", "fn f() { backend::cuda::open() }", "the one line that lists drivers"),
        ("backend/cpu.rs", "use super::{cuda as gpu};", "may import backend::cuda"),
        ("stream.rs", "any.downcast_ref::<Arc<Context>>();", "downcast"),
        ("stream.rs", "let context: &Context = any.downcast_ref()?;", "downcast"),
        ("backend/mod.rs", "trait Backend: Any + Send {}", "downcast"),
    ],
)
def test_a_fault_is_named_with_its_line(check, file, line, complaint):
    assert any(f"{file}:2: " in it and complaint in it for it in check(file, line).splitlines())


def test_a_module_that_has_no_place_is_a_fault(check):
    assert "'calls'" in check("calls.rs", "")
