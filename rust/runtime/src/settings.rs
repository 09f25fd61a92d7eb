//! The environment variables that bound what the runtime costs. Each is read once.

use std::str::FromStr;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Result;

use crate::threads::process::once;
use crate::{Fault, Kind};

pub struct Settings {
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
        Ok(Settings {
            spin: variable("HOSTLINE_SPIN", "seconds from 0 up, such as 0.1", 0.1, seconds)?,
            staging_limit: variable("HOSTLINE_STAGING_LIMIT", "a count of bytes", 2 << 30, Some)?,
            pinned_pool: variable("HOSTLINE_PINNED_POOL", "a count of bytes", 1 << 30, Some)?,
        })
    });
    Ok(read.as_ref().map_err(Fault::clone)?)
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
