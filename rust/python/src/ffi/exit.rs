//! Binds the steps of the exit, which `hostline/_exit.py` calls, and the check for unhandled
//! failures.

use anyhow::Result;
use hostline_runtime::Stream;
use hostline_runtime::exit::{self, Ending};

use crate::{Object, Raised, guard, interpreter, streams, without_gil};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        type Object = crate::Object;
    }

    struct ExitOutcome {
        has_failed: bool,
        is_idle: bool,
    }

    extern "Rust" {
        fn finish_work(is_abrupt: bool) -> Result<()>;
        fn shut_down() -> Result<ExitOutcome>;
        fn has_unhandled() -> bool;
        fn raise_unhandled(stream: &Object) -> Result<()>;
    }
}

fn finish_work(is_abrupt: bool) -> Result<(), Raised> {
    let ending = if is_abrupt { Ending::Abrupt } else { Ending::Normal };
    guard("exit", |gil| without_gil(gil, || exit::finish_work(ending)))
}

fn shut_down() -> Result<bridge::ExitOutcome, Raised> {
    guard("exit", |gil| {
        interpreter::exit::begin();
        let exit::Outcome { has_failed, is_idle } = without_gil(gil, exit::shut_down);
        if has_failed {
            interpreter::exit::refuse_success();
        }
        Ok(bridge::ExitOutcome { has_failed, is_idle })
    })
}

fn has_unhandled() -> bool {
    Stream::may_raise_unhandled()
}

fn raise_unhandled(stream: &Object) -> Result<(), Raised> {
    guard("call", |gil| {
        let stream = streams::stream_of(stream, None)?;
        without_gil(gil, || stream.raise_unhandled())
    })
}
