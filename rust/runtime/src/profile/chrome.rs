//! The trace file, in the JSON object form of Chrome's Trace Event Format. Each write replaces the
//! file's closing lines, so it is complete after every one, and one that fails is undone.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};

use super::ProfileMode;
use super::session::{MAX_SPANS, Point, Span, Track};
use crate::{Kind, failure};

const FORMAT_VERSION: u32 = 1;
/// A GPU's times are rounded, so spans that overlap by less than this are in truth in sequence.
const ROUNDING_NS: u64 = 500;
const PID: u32 = 1;

pub(super) struct Writer {
    file: File,
    path: PathBuf,
    origin: Instant,
    about: Value,
    /// The length of the file without its closing lines.
    written: u64,
    /// Events that have yet to reach the file.
    text: Vec<u8>,
    dropped: u64,
    /// Each stream's number, by its id.
    streams: HashMap<u64, usize>,
    /// The rows of each track, by its name. Spans that overlap in time each need a row.
    rows: HashMap<String, Vec<Row>>,
    /// Where each signal was given.
    signals: BTreeMap<Point, Slice>,
    /// The last number given to a row or an arrow.
    serial: u64,
}

struct Row {
    tid: u64,
    busy_until: u64,
}

/// A span's place: a row, and nanoseconds since the origin.
#[derive(Clone, Copy)]
struct Slice {
    tid: u64,
    start: u64,
    end: u64,
}

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}

/// Replaces all but the first `kept` bytes of a file with `bytes`. An error leaves the file as it was.
fn replace_end(file: &File, kept: u64, bytes: &[u8]) -> std::io::Result<()> {
    let (length, end) = (file.metadata()?.len(), kept + bytes.len() as u64);
    let mut former = vec![0; length.min(end).saturating_sub(kept) as usize];
    file.read_exact_at(&mut former, kept)?;
    file.write_all_at(bytes, kept).inspect_err(|_| {
        _ = file.set_len(length);
        _ = file.write_all_at(&former, kept);
    })?;
    if length > end { file.set_len(end) } else { Ok(()) }
}

impl Writer {
    pub fn create(path: &Path, uri: &str, name: &str, mode: ProfileMode) -> Result<Writer> {
        let refuse = |error: std::io::Error| {
            let remedy = "give the path of a file in a folder that exists and can be written";
            Kind::Value.error(format_args!("cannot write a trace to {path:?}: {error}; {remedy}"))
        };
        let mode = if mode == ProfileMode::Device { "device" } else { "queue" };
        let process = format!("hostline {uri} ({name})");
        let first =
            json!({"ph": "M", "name": "process_name", "pid": PID, "args": {"name": process}});
        let mut options = File::options();
        let mut writer = Writer {
            file: options.read(true).write(true).create(true).open(path).map_err(refuse)?,
            path: path.into(),
            origin: Instant::now(),
            about: json!({
                "format": "hostline-trace",
                "version": FORMAT_VERSION,
                "device": uri,
                "mode": mode,
            }),
            written: 0,
            text: format!("{{\"traceEvents\": [\n{first}").into(),
            dropped: 0,
            streams: HashMap::new(),
            rows: HashMap::new(),
            signals: BTreeMap::new(),
            serial: 0,
        };
        writer.store().map_err(refuse)?;
        Ok(writer)
    }

    /// Appends `spans` to the file. After an error their events are kept for the next write.
    pub fn write(&mut self, mut spans: Vec<Span>, dropped: u64) -> Result<()> {
        if dropped > 0 {
            self.dropped += dropped;
            let lack = format!("the trace {:?} lacks {dropped} spans", self.path);
            let remedy = "call flush_profiling more often";
            failure::print(format!("{lack} past the limit of {MAX_SPANS}; {remedy}\n"), true);
        }
        if self.signals.len() > MAX_SPANS {
            self.signals.clear();
        }
        spans.sort_by_key(|span| span.start);
        let slices: Vec<_> = spans.iter().map(|span| self.add_span(span)).collect();
        for (span, slice) in spans.iter().zip(slices) {
            span.label.waits.iter().for_each(|wait| self.add_arrow(*wait, slice));
        }
        self.store().map_err(|error| {
            let (path, remedy) = (&self.path, "make room, then flush or end again");
            Kind::Runtime.error(format_args!("cannot write the trace {path:?}: {error}; {remedy}"))
        })
    }

    fn store(&mut self) -> std::io::Result<()> {
        self.about["dropped_spans"] = self.dropped.into();
        let end = self.written + self.text.len() as u64;
        let closing =
            format!("\n],\n\"displayTimeUnit\": \"ns\",\n\"otherData\": {}}}\n", self.about);
        replace_end(&self.file, self.written, &[&self.text, closing.as_bytes()].concat())?;
        (self.written, self.text) = (end, Vec::new());
        Ok(())
    }

    fn add(&mut self, tid: u64, mut event: Value) {
        (event["pid"], event["tid"]) = (PID.into(), tid.into());
        self.text.extend(b",\n");
        serde_json::to_writer(&mut self.text, &event).expect("a vector takes any value");
    }

    fn add_span(&mut self, span: &Span) -> Slice {
        let (slice, label) = (self.place(span), &span.label);
        self.signals.extend(label.signals.iter().map(|signal| (*signal, slice)));
        let time = |time: Duration| Value::from(microseconds(time.as_nanos() as u64));
        // These are written as text, since readers of JSON round large numbers.
        let points = |points: &[Point]| {
            let each = points.iter().map(|(id, value)| format!("semaphore {id} at {value}"));
            (!points.is_empty()).then(|| each.collect::<Vec<_>>().join(", ").into())
        };
        let call = label.call.as_ref();
        let args = [
            ("bytes", label.nbytes.map(Value::from)),
            ("span", label.within.as_deref().map(Value::from)),
            ("held_us", label.queued.map(|queued| time(span.start - queued))),
            ("waits", points(&label.waits)),
            ("signals", points(&label.signals)),
            ("run", call.map(|call| call.run.into())),
            ("stall_us", call.map(|call| time(call.stall))),
            ("gil_wait_us", call.map(|call| time(call.gil_wait))),
            ("wall_us", call.and_then(|call| call.wall).map(time)),
            ("cpu_us", call.and_then(|call| call.cpu).map(time)),
            ("error", label.error.as_deref().map(Value::from)),
        ];
        let args: Value = args.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        let event = json!({
            "ph": "X",
            "name": &*label.name,
            "cat": label.category,
            "ts": microseconds(slice.start),
            "dur": microseconds(slice.end - slice.start),
            "args": args,
        });
        self.add(slice.tid, event);
        slice
    }

    /// Draws an arrow from the signal that satisfied `wait`, if that signal is in the trace.
    fn add_arrow(&mut self, wait: Point, to: Slice) {
        let Some((_, &from)) = self.signals.range(wait..=(wait.0, u64::MAX)).next() else { return };
        // Each end binds to the span around its time, and the head must come after the tail.
        let (tail, head) = (from.start + 1, to.start.max(from.start + 1) + 1);
        if head < to.end && from.start != to.start {
            self.serial += 1;
            let id = self.serial;
            for (phase, tid, time) in [("s", from.tid, tail), ("f", to.tid, head)] {
                let (name, ts) = ("dependency", microseconds(time));
                let event =
                    json!({"ph": phase, "name": name, "cat": name, "id": id, "ts": ts, "bp": "e"});
                self.add(tid, event);
            }
        }
    }

    fn place(&mut self, span: &Span) -> Slice {
        let name = match span.track {
            Track::Stream(stream) => format!("stream {}", self.number(stream)),
            Track::Functions(stream) => format!("stream {} functions", self.number(stream)),
            Track::Queue => "queue".into(),
            Track::Host => "host".into(),
            Track::Spans => "spans".into(),
        };
        let [start, end] = [span.start, span.end].map(|at| (at - self.origin).as_nanos() as u64);
        let mut rows = self.rows.remove(&name).unwrap_or_default();
        let free = rows.iter().position(|row| row.busy_until <= start + ROUNDING_NS);
        let index = free.unwrap_or_else(|| {
            let name =
                if rows.is_empty() { name.clone() } else { format!("{name} ({})", rows.len() + 1) };
            self.serial += 1;
            self.add(
                self.serial,
                json!({"ph": "M", "name": "thread_name", "args": {"name": name}}),
            );
            rows.push(Row { tid: self.serial, busy_until: 0 });
            rows.len() - 1
        });
        let row = &mut rows[index];
        let start = start.max(row.busy_until);
        // A few nanoseconds leave room for an arrow inside the span, and a gap after it.
        let slice = Slice { tid: row.tid, start, end: end.max(start + 4) };
        row.busy_until = slice.end + 2;
        self.rows.insert(name, rows);
        slice
    }

    fn number(&mut self, stream: u64) -> usize {
        let next = self.streams.len();
        *self.streams.entry(stream).or_insert(next)
    }
}
