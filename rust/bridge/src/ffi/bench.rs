//! `measure`.

use std::ptr;

use hostline_bench::Options;

use super::cause::guard;
use super::device::Stream;
use crate::CxxError;
use crate::foreign::Closure;

use bridge::{MeasureOptions, Measurement};

#[cxx::bridge(namespace = "hostline::bridge")]
mod bridge {
    unsafe extern "C++" {
        include!("hostline/bridge/device.rs.h");
        include!("hostline/detail/foreign.hpp");
        type Closure = super::Closure;
        type Stream = super::Stream;
    }

    /// Times are seconds.
    struct MeasureOptions {
        min_time: f64,
        max_time: f64,
        precision: f64,
        cold: bool,
        /// Whether `graph` decides if replays of a CUDA graph are timed.
        has_graph: bool,
        graph: bool,
    }

    /// Times are seconds for one launch.
    struct Measurement {
        median: f64,
        /// The ends of a 95% confidence interval for the median.
        low: f64,
        high: f64,
        mean: f64,
        stdev: f64,
        samples: Vec<f64>,
        launches_per_sample: usize,
        method: String,
        warnings: Vec<String>,
    }

    extern "Rust" {
        /// `work` is given a null argument. It queues on `stream` or, if that is null, is done on
        /// return.
        unsafe fn measure(
            work: &Closure,
            stream: *const Stream,
            options: MeasureOptions,
        ) -> Result<Measurement>;
    }
}

unsafe fn measure(
    work: &Closure,
    stream: *const Stream,
    options: MeasureOptions,
) -> Result<Measurement, CxxError> {
    let MeasureOptions { min_time, max_time, precision, cold, has_graph, graph } = options;
    let graph = has_graph.then_some(graph);
    let options = Options { min_time, max_time, precision, cold, graph, or_host: false };
    // SAFETY: the caller vouches for the function and for the pointer.
    let (launch, stream) = unsafe { (|| work.call(ptr::null()), stream.as_ref()) };
    let found =
        guard("measure", || hostline_bench::measure(&launch, stream.map(|it| &it.0), &options))?;
    Ok(Measurement {
        median: found.median,
        low: found.interval.0,
        high: found.interval.1,
        mean: found.mean,
        stdev: found.stdev,
        samples: found.samples,
        launches_per_sample: found.launches_per_sample,
        method: found.method.name().to_owned(),
        warnings: found.warnings,
    })
}
