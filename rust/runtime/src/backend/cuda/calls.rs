//! The [`Driver`] trait for CUDA. The trait's own documentation says what each method does.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each block is sound for one reason: the driver is started, every handle is alive by \
              its type or by the method's contract, and every other pointer is to a local"
)]

use std::collections::HashMap;
use std::ffi::c_void;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::null_mut;

use anyhow::{Context as _, Result};
use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::CUpointer_attribute::*;
use cudarc::driver::sys::CUstreamCaptureMode::{self, *};
use cudarc::driver::sys::CUstreamCaptureStatus::*;
use cudarc::driver::sys::{self, CUmemorytype, CUresult};

use super::{Cuda, KERNEL_FILES, KernelFile, virtual_memory};
use crate::backend::gpu::driver::*;
use crate::memory::Owner;
use crate::{fail, require};

impl Driver for Cuda {
    fn version(&self) -> i32 {
        self.version
    }

    fn gpus(&self) -> &[GpuInfo] {
        &self.gpus
    }

    fn attribute(&self, gpu: usize, attribute: Attribute) -> Result<u64> {
        use Attribute::*;
        let attribute = match attribute {
            MemoryBytes => {
                return Ok(unsafe { cu_get!(cuDeviceTotalMem_v2(_, self.devices[gpu]))? } as u64);
            }
            HasDisplayWatchdog => CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT,
            SupportsMulticast => CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED,
            HasEcc => CU_DEVICE_ATTRIBUTE_ECC_ENABLED,
            ComputeMajor => CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            ComputeMinor => CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            ClockKhz => CU_DEVICE_ATTRIBUTE_CLOCK_RATE,
            MemoryClockKhz => CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
            MemoryBusBits => CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
            L2Bytes => CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE,
            Multiprocessors => CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            BlocksPerMultiprocessor => CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR,
            ThreadsPerMultiprocessor => CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR,
            RegistersPerMultiprocessor => CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR,
            SharedBytesPerMultiprocessor => {
                CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
            }
            ThreadsPerBlock => CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
            RegistersPerBlock => CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK,
            SharedBytesPerBlock => CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK,
        };
        Ok(self.get(gpu, attribute)? as u64)
    }

    fn hardware_queues(&self) -> usize {
        let count = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok();
        count.and_then(|count| count.trim().parse().ok()).unwrap_or(8).clamp(1, 32)
    }

    fn is_active(&self, gpu: usize) -> bool {
        let mut active = 0;
        unsafe { _ = cu_code!(cuDevicePrimaryCtxGetState(self.devices[gpu], &mut 0, &mut active)) };
        active != 0
    }

    fn locate(&self, address: usize) -> Result<Residence> {
        let (mut kind, mut gpu) = (0u32, 0i32);
        let (mut on_host, mut on_device, mut start, mut size) = (0usize, 0usize, 0usize, 0usize);
        let mut keys = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_HOST_POINTER,
            CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let mut values: [*mut c_void; 6] = [
            (&raw mut kind).cast(),
            (&raw mut gpu).cast(),
            (&raw mut on_host).cast(),
            (&raw mut on_device).cast(),
            (&raw mut start).cast(),
            (&raw mut size).cast(),
        ];
        let (count, keys, values) = (keys.len() as u32, keys.as_mut_ptr(), values.as_mut_ptr());
        unsafe { cu!(cuPointerGetAttributes(count, keys, values, address as u64))? };
        if kind == 0 {
            return Ok(Residence::Unknown);
        }
        // Registered memory can have a second address, which only a GPU can use.
        if kind != CUmemorytype::CU_MEMORYTYPE_HOST as u32 || on_host != address {
            return Ok(Residence::Gpu(gpu as usize));
        }
        // The device's address is that of the current context, so the driver may need one.
        if on_device == 0 && self.current_gpu()?.is_none() {
            self.push_context(&self.open(gpu as usize)?)?;
            let residence = self.locate(address);
            self.pop_context();
            return residence;
        }
        Ok(Residence::Host {
            pinned_end: if on_device == address { start + size } else { address },
        })
    }

    fn open(&self, gpu: usize) -> Result<ContextHandle> {
        let (known, device) = (&self.primary_contexts[gpu], self.devices[gpu]);
        let handle = match known.get() {
            Some(&handle) => handle,
            None => unsafe { cu_get!(cuDevicePrimaryCtxRetain(_, device))? as usize },
        };
        _ = known.set(handle);
        Ok(unsafe { ContextHandle::new(handle) })
    }

    fn is_other_context_current(&self, gpu: usize) -> Result<bool> {
        let current = unsafe { cu_get!(cuCtxGetCurrent(_))? } as usize;
        Ok(current != self.open(gpu)?.get() && self.current_gpu()? == Some(gpu))
    }

    fn current_gpu(&self) -> Result<Option<usize>> {
        if unsafe { cu_get!(cuCtxGetCurrent(_))? }.is_null() {
            return Ok(None);
        }
        let device = unsafe { cu_get!(cuCtxGetDevice(_))? };
        Ok(self.devices.iter().position(|known| *known == device))
    }

    fn push_context(&self, context: &ContextHandle) -> Result<bool> {
        if unsafe { cu_get!(cuCtxGetCurrent(_))? } as usize == context.get() {
            return Ok(false);
        }
        unsafe { cu!(cuCtxPushCurrent_v2(context.get() as _)).map(|()| true) }
    }

    fn pop_context(&self) {
        unsafe { _ = cu_code!(cuCtxPopCurrent_v2(&mut null_mut())) };
    }

    fn relax_capture_mode(&self) -> Result<u32> {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        unsafe { cu!(cuThreadExchangeStreamCaptureMode(&mut mode)).map(|()| mode as u32) }
    }

    fn restore_capture_mode(&self, mut mode: u32) {
        let mode = (&raw mut mode).cast::<CUstreamCaptureMode>();
        unsafe { _ = cu_code!(cuThreadExchangeStreamCaptureMode(mode)) };
    }

    fn gpu_of_stream(&self, stream: &StreamHandle) -> Result<(usize, bool)> {
        let mut context = null_mut();
        unsafe { cu!(cuStreamGetCtx(stream.get() as _, &mut context))? };
        unsafe { cu!(cuCtxPushCurrent_v2(context))? };
        let gpu = self.current_gpu();
        self.pop_context();
        let gpu = gpu?.unwrap_or(0);
        Ok((gpu, self.open(gpu)?.get() == context as usize))
    }

    fn create_stream(&self, blocking: bool) -> Result<StreamHandle> {
        let flags = u32::from(!blocking) * sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        unsafe { Ok(StreamHandle::new(cu_get!(cuStreamCreate(_, flags))? as _)) }
    }

    fn destroy_stream(&self, stream: StreamHandle) {
        unsafe { _ = cu_code!(cuStreamDestroy_v2(stream.get() as _)) };
    }

    fn is_idle(&self, stream: &StreamHandle) -> Result<bool> {
        unsafe { cu_code!(cuStreamQuery(stream.get() as _)) }.check_ready("cuStreamQuery")
    }

    fn synchronize(&self) -> Result<()> {
        unsafe { cu!(cuCtxSynchronize()) }
    }

    fn load_kernels(&self) -> Result<HashMap<String, Kernel>> {
        let mut kernels = HashMap::new();
        for KernelFile { fatbin, names, nvcc: (major, minor) } in KERNEL_FILES {
            let module = unsafe { cu_get!(cuModuleLoadData(_, fatbin.as_ptr().cast())) };
            let module = module.with_context(|| {
                format!(
                    "cannot load the kernels, which were compiled with nvcc {major}.{minor}; the \
                     GPU must be sm_75 or later. If this build has no machine code for that GPU, \
                     the driver must support CUDA {major}.{minor} or later"
                )
            })?;
            for name in *names {
                // Under lazy loading, asking for a function by name is what loads it.
                let function = unsafe { cu_get!(cuModuleGetFunction(_, module, name.as_ptr()))? };
                kernels
                    .insert(name.to_string_lossy().into(), unsafe { Kernel::new(function as _) });
            }
        }
        Ok(kernels)
    }

    fn switch_profiler(&self, on: bool) -> Result<()> {
        unsafe { if on { cu!(cuProfilerStart()) } else { cu!(cuProfilerStop()) } }
    }

    fn create_event(&self, timed: bool) -> Result<EventHandle> {
        let flags = u32::from(!timed) * sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        unsafe { Ok(EventHandle::new(cu_get!(cuEventCreate(_, flags))? as _)) }
    }

    fn destroy_event(&self, event: EventHandle) {
        unsafe { _ = cu_code!(cuEventDestroy_v2(event.get() as _)) };
    }

    fn record(&self, event: &EventHandle, stream: &StreamHandle) -> Result<()> {
        unsafe { cu!(cuEventRecord(event.get() as _, stream.get() as _)) }
    }

    fn wait_event(&self, stream: &StreamHandle, event: &EventHandle) -> Result<()> {
        unsafe { cu!(cuStreamWaitEvent(stream.get() as _, event.get() as _, 0)) }
    }

    fn is_reached(&self, event: &EventHandle) -> Result<bool> {
        unsafe { cu_code!(cuEventQuery(event.get() as _)) }.check_ready("cuEventQuery")
    }

    fn seconds_between(&self, start: &EventHandle, end: &EventHandle) -> Result<f64> {
        let mut milliseconds = 0.0;
        unsafe {
            cu!(cuEventElapsedTime(
                &mut milliseconds => *mut f32,
                start.get() as _ => sys::CUevent,
                end.get() as _ => sys::CUevent,
            ))?
        };
        Ok(f64::from(milliseconds) / 1e3)
    }

    fn capture_of(&self, stream: &StreamHandle) -> Result<Option<Capture>> {
        let (mut status, mut id, mut graph) = (CU_STREAM_CAPTURE_STATUS_NONE, 0, null_mut());
        unsafe {
            cu!(cuStreamGetCaptureInfo_v2(
                stream.get() as _ => sys::CUstream,
                &mut status => *mut sys::CUstreamCaptureStatus,
                &mut id => *mut u64,
                &mut graph => *mut sys::CUgraph,
                null_mut() => *mut *const sys::CUgraphNode,
                null_mut() => *mut usize,
            ))?
        };
        require!(
            status != CU_STREAM_CAPTURE_STATUS_INVALIDATED,
            Device(CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED as i32),
            "an earlier error has invalidated this stream's capture; end it and capture again"
        );
        let capture = || Capture { id, graph: unsafe { GraphHandle::new(graph as _) } };
        Ok((status == CU_STREAM_CAPTURE_STATUS_ACTIVE).then(capture))
    }

    fn begin_capture(&self, stream: &StreamHandle) -> Result<()> {
        // A launch runs other libraries, whose allocators call `cudaMalloc` and query events.
        let mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        unsafe { cu!(cuStreamBeginCapture_v2(stream.get() as _, mode)) }
    }

    fn end_capture(&self, stream: &StreamHandle) -> Result<ExecutableHandle> {
        let mut graph = null_mut();
        unsafe {
            cu!(cuStreamEndCapture(stream.get() as _, &mut graph))?;
            let executable = cu_get!(cuGraphInstantiateWithFlags(_, graph, 0));
            _ = cu_code!(cuGraphDestroy(graph));
            Ok(ExecutableHandle::new(executable? as _))
        }
    }

    fn count_nodes(&self, graph: &GraphHandle) -> Result<usize> {
        let mut count = 0;
        unsafe { cu!(cuGraphGetNodes(graph.get() as _, null_mut(), &mut count)).map(|()| count) }
    }

    fn tie_to_graph(&self, graph: &GraphHandle, owner: Owner) -> Result<()> {
        // The box below is released once: by the driver, or here if it makes no object.
        extern "C" fn release(owner: *mut c_void) {
            drop(unsafe { Box::from_raw(owner.cast::<Owner>()) });
        }
        let owner = Box::into_raw(Box::new(owner)).cast();
        let no_sync = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let transfer = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        unsafe {
            let object = cu_get!(cuUserObjectCreate(_, owner, Some(release), 1, no_sync))
                .inspect_err(|_| release(owner))?;
            cu!(cuGraphRetainUserObject(graph.get() as _, object, 1, transfer))
                .inspect_err(|_| _ = cu_code!(cuUserObjectRelease(object, 1)))
        }
    }

    fn launch_graph(&self, graph: &ExecutableHandle, stream: &StreamHandle) -> Result<()> {
        unsafe { cu!(cuGraphLaunch(graph.get() as _, stream.get() as _)) }
    }

    fn destroy_graph(&self, graph: ExecutableHandle) {
        unsafe { _ = cu_code!(cuGraphExecDestroy(graph.get() as _)) };
    }

    unsafe fn launch(
        &self,
        stream: &StreamHandle,
        kernel: &Kernel,
        [gx, gy, gz]: [u32; 3],
        [bx, by, bz]: [u32; 3],
        params: *const c_void,
    ) -> Result<()> {
        let (kernel, on, params) = (kernel.get() as _, stream.get() as _, &mut params.cast_mut());
        unsafe { cu!(cuLaunchKernel(kernel, gx, gy, gz, bx, by, bz, 0, on, params, null_mut())) }
    }

    unsafe fn memcpy(&self, stream: &StreamHandle, src: usize, dst: usize, n: usize) -> Result<()> {
        unsafe { cu!(cuMemcpyAsync(dst as u64, src as u64, n, stream.get() as _)) }
    }

    unsafe fn memset(&self, stream: &StreamHandle, dst: usize, byte: u8, n: usize) -> Result<()> {
        unsafe { cu!(cuMemsetD8Async(dst as u64, byte, n, stream.get() as _)) }
    }

    unsafe fn wait_until_zero(&self, stream: &StreamHandle, address: usize) -> Result<()> {
        let equal = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_EQ as u32;
        unsafe { cu!(cuStreamWaitValue32_v2(stream.get() as _, address as u64, 0, equal)) }
    }

    unsafe fn memcpy_peer(
        &self,
        stream: &StreamHandle,
        (src_gpu, src): (usize, usize),
        (dst_gpu, dst): (usize, usize),
        n: usize,
    ) -> Result<()> {
        let (from, to) = (self.open(src_gpu)?.get() as _, self.open(dst_gpu)?.get() as _);
        unsafe { cu!(cuMemcpyPeerAsync(dst as u64, to, src as u64, from, n, stream.get() as _)) }
    }

    fn has_access(&self, address: usize) -> bool {
        let (mut flags, key) = (0u32, CU_POINTER_ATTRIBUTE_ACCESS_FLAGS);
        unsafe {
            _ = cu_code!(cuPointerGetAttribute((&raw mut flags).cast(), key, address as u64))
        };
        flags == sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as u32
    }

    fn allocate(&self, nbytes: usize) -> Result<usize> {
        Ok(unsafe { cu_get!(cuMemAlloc_v2(_, nbytes))? } as usize)
    }

    unsafe fn free(&self, address: usize) -> Result<()> {
        unsafe { cu!(cuMemFree_v2(address as u64)) }
    }

    fn allocate_pooled(
        &self,
        gpu: usize,
        stream: &StreamHandle,
        nbytes: usize,
    ) -> Result<Option<usize>> {
        let Some(pool) = self.pool(gpu) else { return Ok(None) };
        let (pool, stream) = (pool.handle(), stream.get() as _);
        Ok(Some(unsafe { cu_get!(cuMemAllocFromPoolAsync(_, nbytes, pool, stream))? } as usize))
    }

    unsafe fn free_pooled(&self, stream: &StreamHandle, address: usize) {
        unsafe { _ = cu_code!(cuMemFreeAsync(address as u64, stream.get() as _)) };
    }

    fn trim_pool(&self, gpu: usize, stream: &StreamHandle) -> Result<()> {
        unsafe { cu!(cuStreamSynchronize(stream.get() as _))? };
        self.pool(gpu).map_or(Ok(()), |pool| unsafe { cu!(cuMemPoolTrimTo(pool.handle(), 0)) })
    }

    fn open_pool_to(&self, gpu: usize, peer: usize) {
        if let Some(Some(pool)) = self.pools[gpu].get() {
            pool.admit(peer, || self.can_reach(peer, gpu));
        }
    }

    fn allocate_pinned(&self, nbytes: usize) -> Result<usize> {
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        Ok(unsafe { cu_get!(cuMemHostAlloc(_, nbytes, flags))? } as usize)
    }

    unsafe fn free_pinned(&self, address: usize) {
        unsafe { _ = cu_code!(cuMemFreeHost(address as _)) };
    }

    unsafe fn pin(&self, gpu: usize, address: usize, nbytes: usize) -> Result<()> {
        // Kernels are given the host's address, and a wrong one would kill the context.
        if !self.has(gpu, CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) {
            fail!(
                Device(CUresult::CUDA_ERROR_NOT_SUPPORTED as i32),
                "cuda:{gpu} cannot reach shared host memory at its host address, which Isolated \
                 calls and pinned shareable buffers need; call without Isolated, and do not make \
                 a buffer both pinned and shareable"
            );
        }
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        unsafe { cu!(cuMemHostRegister_v2(address as _, nbytes, flags)) }
    }

    unsafe fn unpin(&self, address: usize) {
        unsafe { _ = cu_code!(cuMemHostUnregister(address as _)) };
    }

    fn create_shared(&self, gpu: usize, nbytes: usize) -> Result<(OwnedFd, usize)> {
        virtual_memory::create(self, gpu, nbytes)
    }

    fn map_shared(&self, gpu: usize, file: BorrowedFd, capacity: usize) -> Result<usize> {
        virtual_memory::map(self, gpu, file, capacity)
    }

    unsafe fn unmap_shared(&self, address: usize, capacity: usize) {
        unsafe { virtual_memory::unmap(address as u64, capacity) };
    }
}
