//! The environment variables that bound what the runtime costs. Each is read once.

use std::str::FromStr;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Result;

use crate::threads::process::once;
use crate::{Fault, Kind};

const DEFAULT_MAX_STALL: f64 = 30.0;
/// A kernel never waits without a limit, so `max_stall` has one too: a day.
pub(crate) const LONGEST_STALL: f64 = 86_400.0;

pub struct Settings {
    /// The seconds that a stream waits for a call that names no `max_stall`.
    pub max_stall: f64,
    /// How long a thread spins for the next call after the last.
    pub spin: Duration,
    /// The pinned staging that one GPU's queued work may hold.
    pub staging_limit: usize,
    /// The idle pinned memory that is kept for one GPU.
    pub pinned_pool: usize,
}

pub fn settings() -> Result<&'static Settings> {
    static SETTINGS: OnceLock<Result<Settings, Fault>> = OnceLock::new();
    let read = once(&SETTINGS, || {
        let seconds = |seconds| Duration::try_from_secs_f64(seconds).ok();
        let stall = |seconds| (seconds > 0.0 && seconds <= LONGEST_STALL).then_some(seconds);
        let stalls = format!("seconds above 0 and up to {LONGEST_STALL}");
        Ok(Settings {
            max_stall: variable("HOSTLINE_MAX_STALL", &stalls, DEFAULT_MAX_STALL, stall)?,
            spin: variable("HOSTLINE_SPIN", "seconds from 0 up, such as 0.1", 0.1, seconds)?,
            staging_limit: variable("HOSTLINE_STAGING_LIMIT", "a count of bytes", 2 << 30, Some)?,
            pinned_pool: variable("HOSTLINE_PINNED_POOL", "a count of bytes", 1 << 30, Some)?,
        })
    });
    Ok(read.as_ref().map_err(Fault::clone)?)
}

/// `HOSTLINE_MAX_STALL`, or 30 seconds. A bad value is reported when a call is validated.
pub fn default_max_stall() -> f64 {
    settings().map_or(DEFAULT_MAX_STALL, |settings| settings.max_stall)
}

fn variable<Raw: FromStr, T>(
    name: &str,
    valid: &str,
    default: Raw,
    convert: impl FnOnce(Raw) -> Option<T>,
) -> Result<T, Fault> {
    let text = std::env::var_os(name).unwrap_or_default();
    let text = text.to_string_lossy();
    let raw = if text.trim().is_empty() { Some(default) } else { text.trim().parse().ok() };
    let message = || format!("{name} is {text:?}; give {valid}, or unset it");
    raw.and_then(convert).ok_or_else(|| Fault { kind: Kind::Value, message: message() })
}
