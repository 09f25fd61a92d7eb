//! Binds the functions through which `hostline.jax` gives host functions to XLA.

use anyhow::Result;

use crate::calls::{Convention, Outs, function_of, refuse_to_block_loop};
use crate::{Held, Object, Raised, guard, imported, xla};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        type Object = crate::Object;
    }

    extern "Rust" {
        fn xla_handler(on_gpu: bool) -> usize;
        fn xla_register(function: &Object, args: usize, results: usize) -> Result<u64>;
        fn xla_forget(key: u64) -> Result<()>;
    }
}

fn xla_handler(on_gpu: bool) -> usize {
    (if on_gpu { xla::on_gpu as *const () } else { xla::on_cpu as *const () }) as usize
}

fn xla_register(callable: &Object, args: usize, results: usize) -> Result<u64, Raised> {
    guard("callback", |gil| {
        let convention = Convention {
            args: (0..args).map(|_| None).collect(),
            outs: Outs::Tuple(smallvec::smallvec![true; results]),
            in_place: false,
        };
        let function = function_of(callable, convention)?;
        refuse_to_block_loop(gil, &*function, "pass a plain function")?;
        let context = Held::new(imported!(gil, c"contextvars", c"copy_context")?.call(&[])?);
        Ok(xla::register(xla::Callback {
            callable: Held::new(callable.clone()),
            context,
            function,
        }))
    })
}

/// Forgets the function that has this key. `guard` frees the function as it returns, which works
/// even at the exit, when the reaper has stopped.
fn xla_forget(key: u64) -> Result<(), Raised> {
    guard("callback", |_| {
        xla::forget(key);
        Ok(())
    })
}
