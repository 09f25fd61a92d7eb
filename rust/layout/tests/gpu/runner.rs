//! Builds `runner.cpp` with AddressSanitizer, and checks what the kernels do with a plan.

use std::collections::BTreeSet;
use std::io::{BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::LazyLock;

use anyhow::Result;
use hostline_layout::gpu::{Launch, Options, Queue, queue_pairs};
use hostline_layout::{Array, Layout};

use crate::cases::Case;

pub const UNTOUCHED: u8 = 0xA5;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("copy_kernel_runner");
    let status = Command::new(std::env::var_os("CXX").unwrap_or("c++".into()))
        .args(["-std=c++17", "-O1", "-g1", "-fno-strict-aliasing", "-fno-sanitize-recover=all"])
        .arg("-fsanitize=address,alignment,bounds,shift,signed-integer-overflow")
        .args(["-Itests/gpu", "-I../../cpp/kernels", "tests/gpu/runner.cpp", "-o"])
        .arg(&program)
        .current_dir(package)
        .status();
    assert!(status.expect("a C++ compiler is installed").success());
    program
});

/// What some blocks asked of the memory system. Each block counts a sector once.
#[derive(Debug, Default)]
pub struct Traffic {
    pub bytes_stored: u64,
    /// Of 8 or 16 bytes.
    pub bytes_in_wide_stores: u64,
    pub sectors_loaded: u64,
    pub partial_sectors: u64,
    /// Through shared memory: one for each request, and more where banks conflict.
    pub gather_passes: u64,
}

enum Request {
    Allocate,
    FreeAll,
    Write,
    Read,
    Launch,
    Sample,
}

/// A GPU of sorts. Addresses are those of the other process.
pub struct Runner {
    child: Child,
    answers: BufReader<ChildStdout>,
    /// What is being checked, for the message if a kernel crashes.
    pub doing: String,
    pub kernels: BTreeSet<&'static str>,
    pub launches: usize,
}

impl Runner {
    pub fn start() -> Runner {
        let mut command = Command::new(&*PROGRAM);
        command.env("ASAN_OPTIONS", "detect_leaks=0").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap());
        Runner { answers, child, doing: String::new(), kernels: BTreeSet::new(), launches: 0 }
    }

    /// Frees all memory, for the next check.
    pub fn begin(&mut self, doing: String) {
        self.send(Request::FreeAll, &[], &[]);
        (self.doing, self.launches) = (doing, 0);
    }

    /// The address of a copy of `bytes`, which is `skew` bytes into a sector.
    pub fn place(&mut self, skew: usize, bytes: &[u8]) -> usize {
        self.send(Request::Allocate, &[0, skew, bytes.len()], &[]);
        let address = self.number() as usize;
        self.send(Request::Write, &[address], &[bytes]);
        address
    }

    pub fn read(&mut self, address: usize, nbytes: usize) -> Vec<u8> {
        self.send(Request::Read, &[address, nbytes], &[]);
        let mut bytes = vec![0; nbytes];
        assert!(self.answers.read_exact(&mut bytes).is_ok(), "a kernel crashed on {}", self.doing);
        bytes
    }

    /// Runs every block, and compares the destination, gaps included, with a plain loop's.
    pub fn check_whole(&mut self, case: &Case) {
        self.begin(format!("{case:?}"));
        let source = Vec::from_iter((0..case.from.span().len()).map(source_byte));
        let mut expected = vec![UNTOUCHED; case.to.span().len()];
        let (src, dst) = (self.place(case.src_skew, &source), self.place(case.dst_skew, &expected));
        queue_pairs(&[case.pair(src, dst)], &Options::default(), self).unwrap();
        for (src, dst) in offsets(&case.from).into_iter().zip(offsets(&case.to)) {
            let size = case.to.itemsize();
            expected[dst..][..size].copy_from_slice(&source[src..][..size]);
        }
        assert!(self.read(dst, expected.len()) == expected, "wrong bytes from {case:?}");
    }

    /// Runs the last block and a few others of each launch, and checks the bytes that they store.
    /// The destination is dense.
    pub fn check_sample(&mut self, case: &Case, blocks: usize) -> Traffic {
        self.begin(format!("{case:?}"));
        let spans = [(case.src_skew, &case.from), (case.dst_skew, &case.to)];
        let [src, dst] = spans.map(|(skew, layout)| {
            self.send(Request::Allocate, &[1, skew, layout.span().len()], &[]);
            self.number() as usize
        });
        let mut sampler = Sampler { runner: self, case, blocks, traffic: Traffic::default() };
        queue_pairs(&[case.pair(src, dst)], &Options::default(), &mut sampler).unwrap();
        sampler.traffic
    }

    /// Sends the numbers, and then each text after its length.
    fn send(&mut self, request: Request, numbers: &[usize], texts: &[&[u8]]) {
        let mut bytes = (request as usize).to_ne_bytes().to_vec();
        bytes.extend(numbers.iter().flat_map(|number| number.to_ne_bytes()));
        for text in texts {
            bytes.extend(text.len().to_ne_bytes());
            bytes.extend(*text);
        }
        let sent = self.child.stdin.as_ref().unwrap().write_all(&bytes);
        assert!(sent.is_ok(), "a kernel crashed on {}", self.doing);
    }

    fn number(&mut self) -> u64 {
        let mut bytes = [0; 8];
        assert!(self.answers.read_exact(&mut bytes).is_ok(), "a kernel crashed on {}", self.doing);
        u64::from_ne_bytes(bytes)
    }
}

impl Queue for Runner {
    fn copy_bytes(&mut self, src: usize, dst: usize, nbytes: usize) -> Result<()> {
        let bytes = self.read(src, nbytes);
        self.send(Request::Write, &[dst], &[&bytes]);
        Ok(())
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<usize> {
        Ok(self.place(0, bytes))
    }

    fn launch(&mut self, Launch { kernel, blocks, tasks, argument }: Launch) -> Result<()> {
        // Barriers here serve one task a block; the stand-in driver runs tiles in a loop.
        let has_barriers = kernel.contains("tiled") || kernel.contains("packed");
        let blocks = if has_barriers { tasks } else { blocks };
        self.send(Request::Launch, &[blocks as usize], &[kernel.as_bytes(), argument]);
        self.kernels.insert(kernel);
        self.launches += 1;
        Ok(())
    }
}

struct Sampler<'a> {
    runner: &'a mut Runner,
    case: &'a Case,
    blocks: usize,
    traffic: Traffic,
}

impl Queue for Sampler<'_> {
    fn copy_bytes(&mut self, _: usize, _: usize, _: usize) -> Result<()> {
        panic!("{:?} is a plain copy", self.case)
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<usize> {
        self.runner.upload(bytes)
    }

    fn launch(&mut self, Launch { kernel, tasks, argument, .. }: Launch) -> Result<()> {
        let Sampler { runner, case, blocks, traffic } = self;
        runner.send(Request::Sample, &[*blocks, tasks as usize], &[kernel.as_bytes(), argument]);
        let stored = runner.number();
        traffic.bytes_stored += stored;
        traffic.bytes_in_wide_stores += runner.number();
        traffic.sectors_loaded += runner.number();
        traffic.partial_sectors += runner.number();
        traffic.gather_passes += runner.number();
        let (from, size) = (&case.from, case.from.itemsize());
        for _ in 0..stored {
            let stored = runner.number();
            let dst = (stored >> 8) as usize;
            let (mut index, mut src) = (dst / size, first_element(from) + dst % size);
            for (&extent, &stride) in from.shape().iter().zip(from.strides()).rev() {
                src = src.wrapping_add_signed((index % extent) as isize * stride);
                index /= extent;
            }
            assert!(index == 0 && stored as u8 == source_byte(src), "byte {dst} of {case:?}");
        }
        Ok(())
    }
}

/// An array whose span begins at `start`.
pub fn array(start: usize, layout: &Layout) -> Array<'_> {
    Array { address: std::ptr::without_provenance_mut(start + first_element(layout)), layout }
}

impl Drop for Runner {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// From the start of the span.
pub fn first_element(layout: &Layout) -> usize {
    layout.span().start.unsigned_abs()
}

/// Of every element in C order, from the start of the span.
pub fn offsets(layout: &Layout) -> Vec<usize> {
    let axes = layout.shape().iter().zip(layout.strides());
    axes.fold(vec![first_element(layout)], |outer, (&extent, &stride)| {
        let along =
            |start: usize| (0..extent).map(move |i| start.wrapping_add_signed(i as isize * stride));
        outer.into_iter().flat_map(along).collect()
    })
}

pub fn source_byte(offset: usize) -> u8 {
    let mixed = (offset as u64).wrapping_mul(0x9E3779B97F4A7C15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xBF58476D1CE4E5B9) >> 56) as u8
}
