//! The measuring loops, for `hostline.bench`. The GIL is held while the launcher runs, so that
//! taking it is never timed, and released for every wait.

use std::cell::Cell;
use std::ptr::NonNull;
use std::time::Duration;

use anyhow::Result;
use hostline_bench::gpu::{Properties, spin, timed_stream};
use hostline_bench::{Criterion, Measurement, Options, Report, Settings, Timer, Workload};
use hostline_runtime::{Kind, Stream, fail, gpu};
use smallvec::SmallVec;

use crate::array::target::current_gpu_stream;
use crate::interpreter::error::Exception;
use crate::interpreter::object::status;
use crate::streams::objects::wrap_stream;
use crate::streams::stream_of;
use crate::{Gil, Object, Raised, guard, without_gil};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        type Object = crate::Object;
    }

    extern "Rust" {
        fn bench_run_state(
            launcher: &Object,
            args: &Object,
            stream: &Object,
            settings: &Object,
        ) -> Result<Object>;
        fn bench_measure(function: &Object, stream: &Object, options: &Object) -> Result<Object>;
        fn bench_compare(
            first: &Object,
            second: &Object,
            stream: &Object,
            options: &Object,
        ) -> Result<Object>;
        fn bench_mark(start: bool) -> Result<()>;
        fn bench_gpus() -> Result<Object>;
        fn bench_gpu_in_use() -> Result<Object>;
        fn bench_call_on(gpu: usize, function: &Object) -> Result<Object>;
        fn bench_timed_stream(gpu: usize) -> Result<Object>;
        fn bench_spin(stream: &Object, seconds: f64) -> Result<()>;
    }
}

thread_local! {
    /// Holds the timer of the launcher (the function being measured) that this thread is running.
    static TIMER: Cell<Option<NonNull<Timer<'static>>>> = const { Cell::new(None) };
}

struct Launcher<'a> {
    function: &'a Object,
    args: SmallVec<[&'a Object; 2]>,
    /// This Python function checks what the first launches return, since a returned value may stand
    /// for work that the launch left undone.
    inspect: Object,
    inspections_left: Cell<usize>,
}

impl<'a> Launcher<'a> {
    fn new(function: &'a Object, args: &'a [Object], fields: Fields) -> Result<Self> {
        Ok(Launcher {
            function,
            args: args.iter().collect(),
            inspect: fields.get("inspect")?,
            inspections_left: Cell::new(fields.count("inspections")?),
        })
    }

    fn call(&self) -> Result<()> {
        let returned = self.function.call(&self.args)?;
        if let Some(left) = self.inspections_left.get().checked_sub(1) {
            self.inspections_left.set(left);
            if !returned.is_none() {
                self.inspect.call(&[&returned])?;
            }
        }
        Ok(())
    }
}

impl Workload for Launcher<'_> {
    fn launch(&self, timer: Option<&Timer>) -> Result<()> {
        let Some(timer) = timer else { return self.call() };
        let outer = TIMER.replace(Some(NonNull::from(timer).cast()));
        let outcome = self.call();
        TIMER.set(outer);
        outcome
    }

    fn idle(&self, wait: &mut dyn FnMut()) {
        struct Wait<'a>(&'a mut dyn FnMut());
        // SAFETY: the closure stays on this thread, and the harness's waits touch no Python object.
        unsafe impl Send for Wait<'_> {}
        let wait = Wait(wait);
        without_gil(self.function.gil(), move || ({ wait }.0)())
    }

    fn check_interrupt(&self) -> Result<()> {
        // SAFETY: this thread holds the GIL.
        status(self.function.gil(), unsafe { pyo3_ffi::PyErr_CheckSignals() }).map(drop)
    }

    fn is_interrupt(&self, error: &anyhow::Error) -> bool {
        let ordinary = crate::imported!(self.function.gil(), c"builtins", c"Exception")
            .is_ok_and(|class| Exception::matches(error, class));
        Kind::of(error) == Kind::Interrupted || Exception::find(error).is_some() && !ordinary
    }

    fn is_capturing(&self) -> bool {
        let gil = self.function.gil();
        let is_capturing = |stream: Stream| without_gil(gil, || stream.is_capturing());
        current_gpu_stream(gil).and_then(|it| it.map_or(Ok(false), is_capturing)).unwrap_or(true)
    }
}

/// Reads the entries of a dict that the Python package has filled and checked.
#[derive(Clone, Copy)]
struct Fields<'a>(&'a Object);

impl Fields<'_> {
    fn get(&self, name: &str) -> Result<Object> {
        self.0.item(&self.0.gil().str(name)?)
    }

    fn flag(&self, name: &str) -> Result<bool> {
        self.get(name)?.is_true()
    }

    fn float(&self, name: &str) -> Result<f64> {
        self.get(name)?.to_float(name)
    }

    fn count<T: TryFrom<i128>>(&self, name: &str) -> Result<T> {
        self.get(name)?.to_int(name)
    }
}

fn read_settings(fields: Fields) -> Result<Settings> {
    let criterion = match fields.get("stopping_criterion")?.as_str()? {
        "stdrel" => Criterion::StdRel {
            min_time: fields.float("min_time")?,
            max_noise: fields.float("max_noise")?,
        },
        "entropy" => Criterion::Entropy {
            max_angle: fields.float("max_angle")?,
            min_r2: fields.float("min_r2")?,
        },
        _ => Criterion::SampleCount { target: fields.count("target_samples")? },
    };
    Ok(Settings {
        criterion,
        min_samples: fields.count("min_samples")?,
        timeout: fields.float("timeout")?,
        skip_time: fields.float("skip_time")?,
        warmup_runs: fields.count("cold_warmup_runs")?,
        max_warmup_time: fields.float("cold_max_warmup_walltime")?,
        throttle_threshold: fields.float("throttle_threshold")?,
        throttle_recovery_delay: fields.float("throttle_recovery_delay")?,
        batch: fields.flag("batch")?,
        batch_target_time: fields.float("batch_target_time")?,
        blocker: !fields.flag("disable_blocking_kernel")?,
        blocker_timeout: fields.float("blocking_kernel_timeout")?,
        early_deadlock_check: fields.flag("early_deadlock_check")?,
        run_once: fields.flag("run_once")?,
        sync: fields.flag("sync")?,
        self_timed: fields.flag("timer")?,
        cupti: fields.flag("cupti")?,
        items: fields.count("items")?,
        bytes: fields.count("bytes")?,
    })
}

fn read_options(fields: Fields) -> Result<Options> {
    Ok(Options {
        min_time: fields.float("min_time")?,
        max_time: fields.float("max_time")?,
        precision: fields.float("precision")?,
        cold: fields.flag("cold")?,
        graph: fields.get("graph")?.optional().map(Object::is_true).transpose()?,
        or_host: fields.flag("or_host")?,
    })
}

fn read_stream(stream: &Object) -> Result<Option<Stream>> {
    stream.optional().map(|stream| stream_of(stream, None)).transpose()
}

fn packed<const N: usize>(gil: Gil, values: impl Iterator<Item = [u8; N]>) -> Result<Object> {
    gil.bytes(values.collect::<Vec<_>>().as_flattened())
}

fn summaries_to_python(gil: Gil, report: &Report) -> Result<Object> {
    gil.tuple(report.summaries.iter().map(|summary| {
        let texts = [&summary.tag, &summary.name, summary.hint, &summary.description];
        let rest = [Ok(gil.bool(summary.shown)), gil.float(summary.value)];
        gil.tuple(texts.map(|it| gil.str(it)).into_iter().chain(rest))
    }))
}

fn report_to_python(gil: Gil, report: Report) -> Result<Object> {
    let log =
        report.log.iter().map(|line| gil.tuple([line.level, &line.text].map(|it| gil.str(it))));
    gil.tuple([
        summaries_to_python(gil, &report),
        gil.tuple(log),
        packed(gil, report.times.iter().map(|time| time.to_ne_bytes())),
        packed(gil, report.frequencies.iter().map(|rate| rate.to_ne_bytes())),
        report.skip_reason.as_deref().map_or(Ok(gil.none()), |it| gil.str(it)),
    ])
}

fn measurement_to_python(gil: Gil, measurement: Measurement) -> Result<Object> {
    let (low, high) = measurement.interval;
    gil.dict([
        ("median", gil.float(measurement.median)?),
        ("interval", gil.tuple([low, high].map(|it| gil.float(it)))?),
        ("mean", gil.float(measurement.mean)?),
        ("stdev", gil.float(measurement.stdev)?),
        ("samples", packed(gil, measurement.samples.iter().map(|time| time.to_ne_bytes()))?),
        ("calls_per_sample", gil.uint(measurement.launches_per_sample as u64)?),
        ("method", gil.str(measurement.method.name())?),
        ("warnings", gil.tuple(measurement.warnings.iter().map(|text| gil.str(text)))?),
        ("summaries", summaries_to_python(gil, &measurement.report)?),
    ])
}

fn bench_run_state(
    launcher: &Object,
    args: &Object,
    stream: &Object,
    settings: &Object,
) -> Result<Object, Raised> {
    guard("State.exec", |gil| {
        let args = args.items()?;
        let launcher = Launcher::new(launcher, &args, Fields(settings))?;
        let (stream, settings) = (read_stream(stream)?, read_settings(Fields(settings))?);
        report_to_python(gil, hostline_bench::run_state(&launcher, stream.as_ref(), &settings)?)
    })
}

fn bench_measure(function: &Object, stream: &Object, options: &Object) -> Result<Object, Raised> {
    guard("measure", |gil| {
        let launcher = Launcher::new(function, &[], Fields(options))?;
        let (stream, options) = (read_stream(stream)?, read_options(Fields(options))?);
        measurement_to_python(gil, hostline_bench::measure(&launcher, stream.as_ref(), &options)?)
    })
}

fn bench_compare(
    first: &Object,
    second: &Object,
    stream: &Object,
    options: &Object,
) -> Result<Object, Raised> {
    guard("compare_functions", |gil| {
        let (fields, stream) = (Fields(options), read_stream(stream)?);
        let (first, second) =
            (Launcher::new(first, &[], fields)?, Launcher::new(second, &[], fields)?);
        let (options, threshold) = (read_options(fields)?, fields.float("threshold")?);
        let found =
            hostline_bench::compare([&first, &second], stream.as_ref(), &options, threshold)?;
        let (low, high) = found.interval;
        gil.tuple([
            gil.float(found.ratio),
            gil.tuple([low, high].map(|it| gil.float(it))),
            gil.str(found.status.name()),
            gil.tuple(found.measurements.map(|it| measurement_to_python(gil, it))),
        ])
    })
}

fn bench_mark(start: bool) -> Result<(), Raised> {
    guard(if start { "Timer.start" } else { "Timer.stop" }, |_| {
        let Some(timer) = TIMER.get() else {
            fail!(Runtime, "a timer works only inside its launcher, on the launcher's thread");
        };
        // SAFETY: `launch` is further up this thread's stack, and holds the timer until it ends.
        let timer = unsafe { timer.as_ref() };
        if start { timer.start() } else { timer.stop() }
    })
}

fn bench_gpus() -> Result<Object, Raised> {
    guard("bench", |gil| {
        let gpus = without_gil(gil, || gpu::gpus().unwrap_or_default());
        gil.tuple(gpus.iter().enumerate().map(|(index, info)| {
            let mut entries = vec![
                ("id", gil.uint(index as u64)?),
                ("name", gil.str(&info.name)?),
                ("uuid", gil.str(&info.uuid)?),
            ];
            for (key, value) in Properties::of(index)?.all()? {
                entries.push((key, gil.uint(value)?));
            }
            gil.dict(entries)
        }))
    })
}

fn bench_gpu_in_use() -> Result<Object, Raised> {
    guard("measure", |gil| {
        without_gil(gil, gpu::gpu_in_use).map_or(Ok(gil.none()), |index| gil.uint(index as u64))
    })
}

fn bench_call_on(gpu: usize, function: &Object) -> Result<Object, Raised> {
    guard("bench", |gil| {
        let _entered = without_gil(gil, || gpu::Context::open(gpu))?.enter()?;
        function.call(&[])
    })
}

fn bench_timed_stream(gpu: usize) -> Result<Object, Raised> {
    guard("bench", |gil| wrap_stream(gil, without_gil(gil, || timed_stream(gpu))?))
}

fn bench_spin(stream: &Object, seconds: f64) -> Result<(), Raised> {
    guard("spin", |gil| {
        let (stream, time) = (read_stream(stream)?, Duration::try_from_secs_f64(seconds)?);
        let Some(stream) = stream.as_ref().and_then(Stream::gpu) else {
            fail!(Value, "this measurement needs the stream of a GPU");
        };
        without_gil(gil, || spin(&stream.enqueue()?, time))
    })
}
