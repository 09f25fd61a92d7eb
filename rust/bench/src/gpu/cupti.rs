//! Hardware counters, through CUPTI's range profiler with user ranges and user replay.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::{mem, ptr};

use anyhow::{Result, bail, ensure};
use cudarc::cupti::sys::{self, *};
use hostline_runtime::gpu::{self, Context};

use super::StreamTimer;
use crate::workload::{Sample, Stopwatch, Workload, idle, sample};

/// A counter that is reported in percent.
pub struct Metric {
    pub name: &'static CStr,
    pub column: &'static str,
    pub description: &'static str,
}

pub const METRICS: [Metric; 5] = [
    Metric {
        name: c"dram__throughput.avg.pct_of_peak_sustained_elapsed",
        column: "HBWPeak",
        description: "Share of the device memory's peak throughput",
    },
    Metric {
        name: c"smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.pct",
        column: "LoadEff",
        description: "Share of the bytes loaded from global memory that were asked for",
    },
    Metric {
        name: c"smsp__sass_average_data_bytes_per_sector_mem_global_op_st.pct",
        column: "StoreEff",
        description: "Share of the bytes stored to global memory that were asked for",
    },
    Metric {
        name: c"l1tex__t_sector_hit_rate.pct",
        column: "L1HitRate",
        description: "L1 hit rate",
    },
    Metric { name: c"lts__t_sector_hit_rate.pct", column: "L2HitRate", description: "L2 hit rate" },
];

/// Far more than five metrics need.
const MAX_PASSES: usize = 256;

/// Calls a function with its parameter block, and gives the block back. CUPTI versions a block by
/// the end of its last field, so that field is named in brackets; fields not given are zero.
macro_rules! cupti {
    ($function:ident($block:ident[$last:ident] $(, $field:ident: $value:expr)* $(,)?)) => {{
        let mut params: $block = mem::zeroed();
        params.structSize = mem::offset_of!($block, $last) + size_of_val(&params.$last);
        $(params.$field = $value;)*
        // cudarc panics at a missing function.
        match sys::culib().get::<unsafe extern "C" fn()>(stringify!($function).as_bytes()) {
            Ok(_) => check(sys::$function(&mut params), stringify!($function)).map(|()| params),
            Err(_) => Err(anyhow::anyhow!("the CUPTI that is loaded is too old. {INSTALL}")),
        }
    }};
}

const INSTALL: &str = "Get it with: pip install 'hostline[cupti]', or with a driver for CUDA 12: \
                       pip install 'nvidia-cuda-cupti-cu12>=12.6'";

fn check(code: CUptiResult, function: &str) -> Result<()> {
    match code {
        CUptiResult::CUPTI_SUCCESS => Ok(()),
        CUptiResult::CUPTI_ERROR_INSUFFICIENT_PRIVILEGES
        | CUptiResult::CUPTI_ERROR_VIRTUALIZED_DEVICE_INSUFFICIENT_PRIVILEGES => bail!(
            "this user may not read the GPU's counters. Run as root (in a container, with \
             CAP_SYS_ADMIN), or load the nvidia module with NVreg_RestrictProfilingToAdminUsers=0"
        ),
        _ => bail!("{function} failed with {code:?}"),
    }
}

/// A profiling session on the context of a timer, which is current for as long as this lives.
pub struct RangeProfiler<'a> {
    timer: &'a StreamTimer<'a>,
    workload: &'a dyn Workload,
    host: *mut CUpti_Profiler_Host_Object,
    target: *mut CUpti_RangeProfiler_Object,
    names: [*const c_char; METRICS.len()],
    /// CUPTI keeps pointers into these two.
    config: Vec<u8>,
    counters: Vec<u8>,
    in_range: Cell<bool>,
    complete: Cell<bool>,
}

impl<'a> RangeProfiler<'a> {
    pub fn new(timer: &'a StreamTimer<'a>, workload: &'a dyn Workload) -> Result<Self> {
        // SAFETY: this only loads the library.
        ensure!(unsafe { sys::is_culib_present() }, "libcupti was not found. {INSTALL}");
        let mut profiler = Self {
            timer,
            workload,
            host: ptr::null_mut(),
            target: ptr::null_mut(),
            names: METRICS.map(|metric| metric.name.as_ptr()),
            config: Vec::new(),
            counters: Vec::new(),
            in_range: Cell::new(false),
            complete: Cell::new(false),
        };
        let context = Context::open(gpu::current_index()?)?.handle() as _;
        profiler.configure(context)?;
        profiler.enable(context)?;
        Ok(profiler)
    }

    /// Works out which counters the metrics need on this chip.
    fn configure(&mut self, context: cudarc::driver::sys::CUcontext) -> Result<()> {
        // SAFETY: zero is valid for every field, and each buffer has the size that CUPTI asked for.
        unsafe {
            cupti!(cuptiProfilerInitialize(CUpti_Profiler_Initialize_Params[pPriv]))?;
            let chip = cupti!(cuptiDeviceGetChipName(
                CUpti_Device_GetChipName_Params[pChipName],
                deviceIndex: self.timer.stream().context().index(),
            ))?;
            let availability = |image: Option<&mut [u8]>| {
                cupti!(cuptiProfilerGetCounterAvailability(
                    CUpti_Profiler_GetCounterAvailability_Params[pCounterAvailabilityImage],
                    ctx: context,
                    counterAvailabilityImageSize: image.as_ref().map_or(0, |image| image.len()),
                    pCounterAvailabilityImage: image.map_or(ptr::null_mut(), <[u8]>::as_mut_ptr),
                ))
            };
            let mut available = vec![0; availability(None)?.counterAvailabilityImageSize];
            availability(Some(&mut available))?;
            self.host = cupti!(cuptiProfilerHostInitialize(
                CUpti_Profiler_Host_Initialize_Params[pHostObject],
                profilerType: CUpti_ProfilerType::CUPTI_PROFILER_TYPE_RANGE_PROFILER,
                pChipName: chip.pChipName,
                pCounterAvailabilityImage: available.as_ptr(),
            ))?
            .pHostObject;
            cupti!(cuptiProfilerHostConfigAddMetrics(
                CUpti_Profiler_Host_ConfigAddMetrics_Params[numMetrics],
                pHostObject: self.host,
                ppMetricNames: self.names.as_mut_ptr(),
                numMetrics: METRICS.len(),
            ))?;
            let size = cupti!(cuptiProfilerHostGetConfigImageSize(
                CUpti_Profiler_Host_GetConfigImageSize_Params[configImageSize],
                pHostObject: self.host,
            ))?;
            self.config = vec![0; size.configImageSize];
            cupti!(cuptiProfilerHostGetConfigImage(
                CUpti_Profiler_Host_GetConfigImage_Params[pConfigImage],
                pHostObject: self.host,
                configImageSize: self.config.len(),
                pConfigImage: self.config.as_mut_ptr(),
            ))?;
        }
        Ok(())
    }

    fn enable(&mut self, context: cudarc::driver::sys::CUcontext) -> Result<()> {
        // SAFETY: as in `configure`; both images outlive the session, which `drop` ends.
        unsafe {
            self.target = cupti!(cuptiRangeProfilerEnable(
                CUpti_RangeProfiler_Enable_Params[pRangeProfilerObject],
                ctx: context,
            ))?
            .pRangeProfilerObject;
            let size = cupti!(cuptiRangeProfilerGetCounterDataSize(
                CUpti_RangeProfiler_GetCounterDataSize_Params[counterDataSize],
                pRangeProfilerObject: self.target,
                pMetricNames: self.names.as_mut_ptr(),
                numMetrics: METRICS.len(),
                maxNumOfRanges: 1,
                maxNumRangeTreeNodes: 1,
            ))?;
            self.counters = vec![0; size.counterDataSize];
            cupti!(cuptiRangeProfilerCounterDataImageInitialize(
                CUpti_RangeProfiler_CounterDataImage_Initialize_Params[pCounterData],
                pRangeProfilerObject: self.target,
                counterDataSize: self.counters.len(),
                pCounterData: self.counters.as_mut_ptr(),
            ))?;
            cupti!(cuptiRangeProfilerSetConfig(
                CUpti_RangeProfiler_SetConfig_Params[targetNestingLevel],
                pRangeProfilerObject: self.target,
                configSize: self.config.len(),
                pConfig: self.config.as_ptr(),
                counterDataImageSize: self.counters.len(),
                pCounterDataImage: self.counters.as_mut_ptr(),
                range: CUpti_ProfilerRange::CUPTI_UserRange,
                replayMode: CUpti_ProfilerReplayMode::CUPTI_UserReplay,
                maxRangesPerPass: 1,
                numNestingLevels: 1,
                minNestingLevel: 1,
                targetNestingLevel: 1,
            ))?;
        }
        Ok(())
    }

    /// Launches until every counter is read. Gives the number of launches and the metrics.
    pub fn collect(mut self, self_timed: bool) -> Result<(usize, [f64; METRICS.len()])> {
        let mut passes = 0;
        while !self.complete.get() {
            ensure!(passes < MAX_PASSES, "CUPTI still wants more after {passes} passes");
            sample(&self, self.workload, self_timed)?;
            passes += 1;
        }
        let mut percentages = [0.0; METRICS.len()];
        // SAFETY: the session is open, and there is a value for each name.
        unsafe {
            cupti!(cuptiRangeProfilerDecodeData(
                CUpti_RangeProfiler_DecodeData_Params[numOfRangeDropped],
                pRangeProfilerObject: self.target,
            ))?;
            cupti!(cuptiProfilerHostEvaluateToGpuValues(
                CUpti_Profiler_Host_EvaluateToGpuValues_Params[pMetricValues],
                pHostObject: self.host,
                pCounterDataImage: self.counters.as_ptr(),
                counterDataImageSize: self.counters.len(),
                ppMetricNames: self.names.as_mut_ptr(),
                numMetrics: METRICS.len(),
                pMetricValues: percentages.as_mut_ptr(),
            ))?;
        }
        Ok((passes, percentages.map(|percent| percent / 100.0)))
    }

    fn end_pass(&self) -> Result<()> {
        self.in_range.set(false);
        // SAFETY: the session is open.
        unsafe {
            let popped = cupti!(cuptiRangeProfilerPopRange(
                CUpti_RangeProfiler_PopRange_Params[pRangeProfilerObject],
                pRangeProfilerObject: self.target,
            ));
            let pass = cupti!(cuptiRangeProfilerStop(
                CUpti_RangeProfiler_Stop_Params[isAllPassSubmitted],
                pRangeProfilerObject: self.target,
            ));
            self.complete.set(popped.and(pass)?.isAllPassSubmitted != 0);
        }
        Ok(())
    }
}

impl Stopwatch for RangeProfiler<'_> {
    fn start(&self) -> Result<()> {
        idle(self.workload, || self.timer.flush_now())?;
        // SAFETY: the session is open, and the name is static.
        unsafe {
            cupti!(cuptiRangeProfilerStart(
                CUpti_RangeProfiler_Start_Params[pRangeProfilerObject],
                pRangeProfilerObject: self.target,
            ))?;
            self.in_range.set(true);
            cupti!(cuptiRangeProfilerPushRange(
                CUpti_RangeProfiler_PushRange_Params[pRangeName],
                pRangeProfilerObject: self.target,
                pRangeName: c"hostline".as_ptr(),
            ))?;
        }
        Ok(())
    }

    fn stop(&self) -> Result<Sample> {
        idle(self.workload, || self.end_pass())?;
        self.timer.drain()?;
        Ok(Sample::default())
    }

    fn abandon(&self, cause: &anyhow::Error) {
        if self.in_range.get() {
            _ = idle(self.workload, || self.end_pass());
        }
        self.timer.abandon(cause);
    }
}

impl Drop for RangeProfiler<'_> {
    fn drop(&mut self) {
        // SAFETY: each object was made by this session, and is not used again.
        unsafe {
            if !self.target.is_null() {
                _ = cupti!(cuptiRangeProfilerDisable(
                    CUpti_RangeProfiler_Disable_Params[pRangeProfilerObject],
                    pRangeProfilerObject: self.target,
                ));
            }
            if !self.host.is_null() {
                _ = cupti!(cuptiProfilerHostDeinitialize(
                    CUpti_Profiler_Host_Deinitialize_Params[pHostObject],
                    pHostObject: self.host,
                ));
            }
        }
    }
}
