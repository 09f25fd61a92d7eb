//! Compiles `cpp/kernels` and writes `kernel_files.rs`, an expression of type `&[KernelFile]` for
//! `backend/cuda`. It is empty where there is no nvcc.

use std::path::Path;
use std::{fs, io};

const KERNELS: &str = "../../cpp/kernels";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={KERNELS}");
    for variable in ["CUDACXX", "HOSTLINE_CUDA_ARCHITECTURES"] {
        println!("cargo::rerun-if-env-changed={variable}");
    }

    let out_dir = cmake::Config::new(KERNELS).build_target("kernels").build();
    let images = fs::read_to_string(out_dir.join("build/images.txt"))?;
    if images.is_empty() {
        // Only a build that lacks nvcc gains from running again when PATH changes.
        println!("cargo::rerun-if-env-changed=PATH");
    }

    // The driver reads a fatbin's header in place, so it has to be aligned.
    let entries: String = images.lines().map(Path::new).map(describe).collect::<io::Result<_>>()?;
    let source = format!(
        "{{ #[allow(dead_code)] #[repr(C, align(16))] struct Aligned<T>(T); \
         static FILES: &[KernelFile] = &[{entries}]; FILES }}"
    );
    fs::write(out_dir.join("kernel_files.rs"), source)
}

/// Writes the `KernelFile` of one fatbin. Drivers before CUDA 12.4 cannot list a module's kernels,
/// so their names are read here, from the PTX beside the fatbin.
fn describe(fatbin: &Path) -> io::Result<String> {
    let ptx = fs::read_to_string(fatbin.with_extension("ptx"))?;
    let between = |start: &'static str, end| {
        ptx.split(start).skip(1).filter_map(move |rest| Some(rest.split_once(end)?.0.trim()))
    };
    let names: String = between(".entry ", '(').map(|name| format!("c{name:?},")).collect();
    let (major, minor) = between("Cuda compilation tools, release ", ',')
        .find_map(|version| version.split_once('.'))
        .ok_or_else(|| io::Error::other(format!("the PTX of {fatbin:?} names no nvcc version")))?;
    Ok(format!(
        "KernelFile {{ fatbin: &Aligned(*include_bytes!({fatbin:?})).0, names: &[{names}], \
         nvcc: ({major}, {minor}) }},"
    ))
}
