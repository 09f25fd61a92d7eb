//! A C function as a call's function. It never takes the GIL.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice, DLTensor};
use hostline_runtime::calls::{Function, Pending, Run, Views};
use hostline_runtime::{Kind, View, fail, require};
use smallvec::SmallVec;

use super::Convention;
use super::cpp::CppFunction;
use crate::interpreter::hooks;
use crate::{Held, Object, name};

/// The most bytes that are kept of an exception's message.
const MESSAGE_BYTES: usize = 4096;

unsafe extern "C" {
    /// `cpp/python/native.cpp` defines it.
    fn hostline_call_native(
        function: *const c_void,
        user_data: *mut c_void,
        args: *const DLTensor,
        n_args: i32,
        outs: *mut DLTensor,
        n_outs: i32,
        done: *const c_void,
        thrown: *mut c_char,
        room: usize,
    ) -> c_int;
}

pub struct Native {
    address: usize,
    user_data: usize,
    is_deferred: bool,
    name: Arc<str>,
    /// Keeps alive the code and the user data, where they were given as objects.
    owner: Arc<Held>,
}

/// The arrays of a run as C sees them: the arguments, then the outputs.
struct Tensors {
    tensors: Vec<DLTensor>,
    /// The shapes and strides that the tensors point to.
    _numbers: Vec<i64>,
    args: Views,
}

/// Starts with the `HostlineCompletion` of `hostline/native.h`. It keeps all that a deferred
/// function was given, until that function has returned and `finish` has been called.
#[repr(C)]
struct Completion {
    finish: unsafe extern "C" fn(*const Completion, *const c_char),
    /// Whether the reference that the C side holds has been given up.
    is_finished: AtomicBool,
    tensors: Tensors,
    _owner: Arc<Held>,
    /// It comes last, because dropping it tells those who wait that the arrays have been let go.
    pending: Pending,
}

// SAFETY: the tensors' pointers lead only to memory that the same value keeps, and that Rust never
// writes.
unsafe impl Send for Completion {}
// SAFETY: as above.
unsafe impl Sync for Completion {}

pub fn is_native(function: &Object) -> Result<bool> {
    Ok(function.is_instance(hooks::NATIVE.get(function.gil())?))
}

impl Native {
    pub fn new(native: &Object, convention: &Convention) -> Result<Native> {
        for (index, arg) in convention.args.iter().enumerate() {
            if let Some(arg) = arg.as_ref().and_then(|arg| arg.get(native.gil()).optional()) {
                let expected =
                    "an array or None (a Native function gets other data through user_data)";
                return Err(arg.wrong_type(&format!("argument {index}"), expected));
            }
        }
        let address: usize = native.getattr(name!(c"address"))?.to_int("address")?;
        require!(
            address != 0,
            Value,
            "the Native function's address is null; give the address of a C function"
        );
        Ok(Native {
            address,
            user_data: native.getattr(name!(c"user_data"))?.to_int("user_data")?,
            is_deferred: native.getattr(name!(c"deferred"))?.is_true()?,
            name: format!("the native function at {address:#x}").into(),
            owner: Arc::new(Held::new(native.clone())),
        })
    }

    /// Returns the C++ function that this stands for, if there is one, and otherwise itself.
    pub fn into_function(self) -> Arc<dyn Function> {
        // SAFETY: the values come from the `hostline.Native` that `owner` keeps alive.
        match unsafe { CppFunction::behind(self.address, self.user_data) } {
            Some(function) => function,
            None => Arc::new(self),
        }
    }

    fn call(&self, tensors: &Tensors, done: *const Completion) -> Result<()> {
        let (n_args, all) = (tensors.args.len(), tensors.tensors.as_ptr().cast_mut());
        let mut room = MaybeUninit::<[c_char; MESSAGE_BYTES]>::uninit();
        let thrown = room.as_mut_ptr().cast::<c_char>();
        // SAFETY: whoever makes a `Native` vouches for its signature. The tensors describe live
        // host memory and outlive the call, and `thrown` always holds a string that ends in a zero.
        let (status, thrown) = unsafe {
            thrown.write(0);
            let status = hostline_call_native(
                self.address as _,
                self.user_data as _,
                all,
                n_args as i32,
                all.add(n_args),
                (tensors.tensors.len() - n_args) as i32,
                done.cast(),
                thrown,
                MESSAGE_BYTES,
            );
            (status, CStr::from_ptr(thrown))
        };
        require!(thrown.is_empty(), Runtime, "{}", thrown.to_string_lossy());
        require!(status == 0, Runtime, "it returned {status}, and only 0 means success");
        Ok(())
    }
}

impl Function for Native {
    fn name(&self) -> Arc<str> {
        self.name.clone()
    }

    fn run(&self, run: &Run) -> Result<()> {
        let tensors = Tensors::new(run)?;
        if !self.is_deferred {
            return self.call(&tensors, ptr::null());
        }
        let (is_finished, _owner) = (AtomicBool::new(false), self.owner.clone());
        let completion =
            Arc::new(Completion { finish, is_finished, tensors, _owner, pending: run.defer()? });
        let done = Arc::into_raw(completion.clone());
        self.call(&completion.tensors, done).inspect_err(|_| {
            if !completion.is_finished.swap(true, Ordering::AcqRel) {
                // SAFETY: a function that fails does not call `finish`, so its reference ends here.
                drop(unsafe { Arc::from_raw(done) });
            }
        })
    }
}

/// # Safety
/// `done` was given to a deferred function and has not been finished. `error` is null or a C
/// string.
unsafe extern "C" fn finish(done: *const Completion, error: *const c_char) {
    // SAFETY: this takes over the reference that `Native::run` made for the C side.
    let completion = unsafe { Arc::from_raw(done) };
    completion.is_finished.store(true, Ordering::Release);
    if error.is_null() {
        return completion.pending.finish(None);
    }
    // SAFETY: the caller's promise.
    let message = unsafe { CStr::from_ptr(error) }.to_string_lossy();
    completion.pending.fail(Kind::Runtime.error(message));
}

impl Tensors {
    fn new(run: &Run) -> Result<Tensors> {
        let args = run.dense_args()?;
        let views = args.iter().chain(run.outs());
        let numbers: Vec<i64> = views.clone().flat_map(shape_and_strides).collect();
        let mut rest = &numbers[..];
        let tensors = views.map(|view| {
            let own = rest.split_off(..2 * view.shape().len()).expect("each view has its numbers");
            tensor_of(view, own)
        });
        Ok(Tensors { tensors: tensors.collect::<Result<_>>()?, _numbers: numbers, args })
    }
}

/// The shape, then the strides in elements.
fn shape_and_strides(view: &View) -> SmallVec<[i64; 8]> {
    let dense = view.layout().to_dense();
    let strides = dense.strides().iter().map(|&stride| stride as i64 / dense.itemsize() as i64);
    view.shape().iter().map(|&extent| extent as i64).chain(strides).collect()
}

fn tensor_of(view: &View, shape_and_strides: &[i64]) -> Result<DLTensor> {
    let Some((code, bits, lanes)) = view.dtype().to_dlpack() else {
        fail!(Type, "DLPack cannot describe {}; view the array as uint8", view.dtype());
    };
    let (shape, strides) = shape_and_strides.split_at(view.shape().len());
    Ok(DLTensor {
        data: view.address() as *mut c_void,
        device: DLDevice::CPU,
        ndim: shape.len() as i32,
        dtype: DLDataType { code: DLDataTypeCode(code), bits, lanes },
        shape: shape.as_ptr().cast_mut(),
        strides: strides.as_ptr().cast_mut(),
        byte_offset: 0,
    })
}
