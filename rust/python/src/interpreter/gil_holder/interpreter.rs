//! Reads CPython's threads and frames without the GIL, as a sampling profiler does.
//!
//! They may change or be freed meanwhile, so every read goes through `/proc/self/mem`, where a bad
//! address is an error and not a fault. Nothing outside the limited API is linked.

use std::ffi::{CStr, c_void};
use std::fs::File;
use std::os::unix::fs::FileExt;

use pyo3_ffi::{Py_GetVersion, PyBytes_Type, PyInterpreterState_Get, PyUnicode_Type};

use crate::Gil;

/// Bounds on what a torn read can cost.
const MAX_THREADS: usize = 100_000;
const MAX_FRAMES: usize = 200;
const MAX_CHARACTERS: usize = 4096;
const MAX_LINE_TABLE: usize = 16 << 20;

/// Where fields lie in one minor version of 64-bit CPython, by `offsetof` in its headers.
#[derive(Clone, Copy)]
struct Offsets {
    /// In `PyThreadState`. Before `_status`, one global held the running thread.
    status: Option<usize>,
    thread_id: usize,
    native_thread_id: Option<usize>,
    /// The pointers that lead from a thread to its innermost frame.
    to_frame: &'static [usize],
    /// In a frame.
    previous: usize,
    code: usize,
    instruction: usize,
    /// In `PyCodeObject`. Before it held its instructions, a frame had their index.
    instructions: Option<usize>,
    first_line: usize,
    file: usize,
    function: usize,
    line_table: usize,
    /// The sizes of `PyASCIIObject` and `PyCompactUnicodeObject`.
    text_headers: [usize; 2],
}

const V3_10: Offsets = Offsets {
    status: None,
    thread_id: 176,
    native_thread_id: None,
    to_frame: &[24],
    previous: 24,
    code: 32,
    instruction: 96,
    instructions: None,
    first_line: 40,
    file: 104,
    function: 112,
    line_table: 120,
    text_headers: [48, 72],
};
const V3_11: Offsets = Offsets {
    thread_id: 152,
    native_thread_id: Some(160),
    to_frame: &[56, 8],
    previous: 48,
    instruction: 56,
    instructions: Some(184),
    first_line: 72,
    file: 112,
    function: 128,
    line_table: 136,
    ..V3_10
};
const V3_12: Offsets = Offsets {
    status: Some(24),
    thread_id: 136,
    native_thread_id: Some(144),
    to_frame: &[56, 0],
    previous: 8,
    code: 0,
    instructions: Some(192),
    first_line: 68,
    text_headers: [40, 56],
    ..V3_11
};
const V3_13: Offsets = Offsets {
    status: Some(32),
    thread_id: 152,
    native_thread_id: Some(160),
    to_frame: &[72],
    instructions: Some(200),
    ..V3_12
};
const V3_14: Offsets = Offsets { instructions: Some(208), ..V3_13 };

// The same in all of them.
const NEXT_THREAD: usize = 8;
const IS_ACTIVE: usize = 1 << 4;
const TYPE: usize = 8;
const LENGTH: usize = 16;
const BYTES_DATA: usize = 32;
const TEXT_STATE: usize = 32;
const IS_COMPACT: usize = 1 << 5;
const IS_ASCII: usize = 1 << 6;

type FirstThread = unsafe extern "C" fn(interpreter: usize) -> usize;

pub struct Interpreter {
    offsets: Offsets,
    address: usize,
    /// Gives the head of the list of threads, or without `status` the running one.
    first_thread: FirstThread,
}

#[derive(Clone, Copy)]
pub struct Thread {
    address: usize,
    /// As `threading.get_ident` and `get_native_id` give them.
    pub ident: u64,
    pub native_id: Option<u64>,
}

pub struct Frame {
    pub function: String,
    pub file: String,
    pub line: i64,
}

impl Interpreter {
    /// `None` for a free-threaded Python, and for a version that has no offsets here.
    pub fn current(_: Gil) -> Option<Interpreter> {
        // SAFETY: the text is static.
        let version = unsafe { CStr::from_ptr(Py_GetVersion()) }.to_str().ok()?;
        let offsets = match version.get(..5)? {
            _ if version.contains("free-threading") => return None,
            "3.10." => V3_10,
            "3.11." => V3_11,
            "3.12." => V3_12,
            "3.13." => V3_13,
            "3.14." => V3_14,
            _ => return None,
        };
        let name = match offsets.status {
            Some(_) => c"PyInterpreterState_ThreadHead",
            None => c"_PyThreadState_UncheckedGet",
        };
        // SAFETY: both functions return a pointer, and take the interpreter or ignore it.
        unsafe {
            let found = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            let first_thread = std::mem::transmute::<*mut c_void, Option<FirstThread>>(found)?;
            Some(Interpreter { offsets, address: PyInterpreterState_Get() as usize, first_thread })
        }
    }

    pub fn reader(&self) -> Option<Reader<'_>> {
        Some(Reader { interpreter: self, memory: File::open("/proc/self/mem").ok()? })
    }
}

pub struct Reader<'a> {
    interpreter: &'a Interpreter,
    memory: File,
}

impl Reader<'_> {
    pub fn gil_holder(&self) -> Option<Thread> {
        let Interpreter { offsets, address, first_thread } = self.interpreter;
        // SAFETY: it loads one word of the main interpreter or of the runtime, which are static.
        let first = unsafe { first_thread(*address) };
        let is_active = |&thread: &usize| {
            let active = |at| self.word(thread, at).is_some_and(|bits| bits & IS_ACTIVE != 0);
            offsets.status.is_none_or(active)
        };
        let address = self.list(Some(first), NEXT_THREAD).take(MAX_THREADS).find(is_active)?;
        let id = |at| self.word(address, at).map(|id| id as u64);
        let (ident, native_id) = (id(offsets.thread_id)?, offsets.native_thread_id.and_then(id));
        Some(Thread { address, ident, native_id })
    }

    /// From the innermost outwards, without those that have no code.
    pub fn frames(&self, thread: &Thread) -> impl Iterator<Item = Frame> {
        let Offsets { to_frame, previous, .. } = self.interpreter.offsets;
        let first = to_frame.iter().try_fold(thread.address, |from, &at| self.word(from, at));
        self.list(first, previous).take(MAX_FRAMES).filter_map(|frame| self.frame(frame))
    }

    fn frame(&self, frame: usize) -> Option<Frame> {
        let offsets = &self.interpreter.offsets;
        // From 3.14 on, the low bits are a tag.
        let code = self.word(frame, offsets.code)? & !3;
        let instruction = self.word(frame, offsets.instruction)?;
        let table = self.word(code, offsets.line_table)?;
        let length = self.length(table, &raw const PyBytes_Type as usize)?;
        let table = self.read(table, BYTES_DATA, length.min(MAX_LINE_TABLE))?;
        let lines_down = match offsets.instructions {
            Some(at) => lines_to(instruction.saturating_sub(code + at) / 2, &table),
            None => lines_to_in_3_10((instruction as i32).max(0) as usize, &table),
        };
        Some(Frame {
            function: self.text(self.word(code, offsets.function)?)?,
            file: self.text(self.word(code, offsets.file)?)?,
            line: i64::from(self.word(code, offsets.first_line)? as i32) + lines_down,
        })
    }

    fn text(&self, object: usize) -> Option<String> {
        let length = self.length(object, &raw const PyUnicode_Type as usize)?.min(MAX_CHARACTERS);
        let state = self.word(object, TEXT_STATE).filter(|state| state & IS_COMPACT != 0)?;
        let width = Some(state >> 2 & 7).filter(|width| matches!(width, 1 | 2 | 4))?;
        let header = self.interpreter.offsets.text_headers[usize::from(state & IS_ASCII == 0)];
        let character = |bytes: &[u8]| {
            let point = bytes.iter().rfold(0, |point, &byte| point << 8 | u32::from(byte));
            char::from_u32(point).map_or_else(|| format!("\\u{point:04x}"), String::from)
        };
        Some(self.read(object, header, length * width)?.chunks(width).map(character).collect())
    }

    /// `None` unless `object` is of `class`.
    fn length(&self, object: usize, class: usize) -> Option<usize> {
        self.word(object, LENGTH).filter(|_| self.word(object, TYPE) == Some(class))
    }

    fn list(&self, first: Option<usize>, link: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(first, move |&item| self.word(item, link)).take_while(|&it| it != 0)
    }

    fn word(&self, address: usize, offset: usize) -> Option<usize> {
        Some(usize::from_ne_bytes(self.read(address, offset, size_of::<usize>())?.try_into().ok()?))
    }

    fn read(&self, address: usize, offset: usize, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.memory.read_exact_at(&mut bytes, address.checked_add(offset)? as u64).ok()?;
        Some(bytes)
    }
}

/// How far below its code's first line an instruction is, by CPython's table of locations. An
/// entry's first byte alone has the top bit set, and holds its form and how many units it covers.
fn lines_to(instruction: usize, table: &[u8]) -> i64 {
    let signed = |bytes: &[u8]| {
        let last = bytes.iter().position(|byte| byte & 64 == 0).unwrap_or(0);
        let digits = bytes.iter().take(last.min(5) + 1);
        let value = digits.rfold(0, |value, byte| value << 6 | i64::from(byte & 63));
        if value & 1 == 0 { value >> 1 } else { -(value >> 1) }
    };
    let entries = table.chunk_by(|_, next| next & 128 == 0).map(|entry| {
        let lines = match entry[0] >> 3 & 15 {
            form @ 10..=12 => i64::from(form - 10),
            13 | 14 => signed(&entry[1..]),
            _ => 0,
        };
        (usize::from(entry[0] & 7) + 1, lines)
    });
    sum_lines(instruction, entries)
}

/// There an entry is a count of bytes and a change of line, with -128 for none.
fn lines_to_in_3_10(instruction: usize, table: &[u8]) -> i64 {
    let lines = |byte: u8| if byte == 128 { 0 } else { i64::from(byte as i8) };
    sum_lines(2 * instruction, table.chunks_exact(2).map(|it| (usize::from(it[0]), lines(it[1]))))
}

/// Each entry is a length and a change of line. Adds those that start no later than `position`.
fn sum_lines(position: usize, entries: impl Iterator<Item = (usize, i64)>) -> i64 {
    let mut end = 0;
    let reached = entries.take_while(|(length, _)| {
        end += length;
        end - length <= position
    });
    reached.map(|(_, lines)| lines).sum()
}
