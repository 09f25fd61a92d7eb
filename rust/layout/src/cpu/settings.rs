//! What `HOSTLINE_SIMD`, `HOSTLINE_THREADS` and the machine allow.

use std::num::NonZero;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::{env, ptr, thread};

use anyhow::Result;

use super::simd::{INSTRUCTION_SETS, InstructionSet};
use crate::fail;

/// How copies run in this process.
pub struct Settings {
    pub simd: &'static str,
    /// The most threads that one copy uses, the caller's included.
    pub threads: usize,
    pub(super) set: &'static InstructionSet,
}

/// Fails where `HOSTLINE_SIMD` or `HOSTLINE_THREADS` is invalid. The first valid values are kept.
#[inline]
pub fn settings() -> Result<&'static Settings> {
    // No lock, which a `fork` could find held.
    static SETTINGS: AtomicPtr<Settings> = AtomicPtr::new(ptr::null_mut());
    loop {
        // SAFETY: settings are never freed.
        if let Some(settings) = unsafe { SETTINGS.load(Acquire).as_ref() } {
            return Ok(settings);
        }
        let read = Settings::parse(&variable("HOSTLINE_SIMD"), &variable("HOSTLINE_THREADS"))?;
        // A thread that loses this race leaks a few bytes, and takes the winner's.
        _ = SETTINGS.compare_exchange(
            ptr::null_mut(),
            Box::into_raw(Box::new(read)),
            AcqRel,
            Acquire,
        );
    }
}

fn variable(name: &str) -> String {
    env::var_os(name).unwrap_or_default().to_string_lossy().trim().to_owned()
}

fn is_automatic(value: &str) -> bool {
    value.is_empty() || value.eq_ignore_ascii_case("auto")
}

impl Settings {
    fn parse(simd: &str, threads: &str) -> Result<Settings> {
        let allowed = INSTRUCTION_SETS
            .iter()
            .skip_while(|set| !is_automatic(simd) && !simd.eq_ignore_ascii_case(set.name));
        let Some(set) = { allowed }.find(|set| (set.is_available)()) else {
            let names: Vec<_> = INSTRUCTION_SETS.iter().map(|set| set.name).collect();
            fail!(Value, "HOSTLINE_SIMD={simd:?} is not valid; use auto, {}", names.join(", "))
        };
        // This counts the CPUs of the affinity mask, and no more than the cgroup's quota.
        let available = thread::available_parallelism().map_or(1, NonZero::get);
        let threads = match threads.parse::<NonZero<usize>>() {
            Ok(cap) => available.min(cap.get()),
            Err(_) if is_automatic(threads) => available,
            Err(_) => fail!(
                Value,
                "HOSTLINE_THREADS={threads:?} is not valid; use auto, or a whole number from 1 up \
                 (this process can use {available})"
            ),
        };
        Ok(Settings { simd: set.name, threads, set })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(simd: &str, threads: &str) -> String {
        Settings::parse(simd, threads).err().expect("invalid").to_string()
    }

    #[test]
    fn the_variables_are_caps() {
        let (capped, free) = (Settings::parse("Portable", "1"), Settings::parse("", "auto"));
        let (capped, free) = (capped.unwrap(), free.unwrap());
        assert_eq!((capped.simd, capped.threads), ("portable", 1));
        let generous = Settings::parse(INSTRUCTION_SETS[0].name, "100000").unwrap();
        assert_eq!((generous.simd, generous.threads), (free.simd, free.threads));
    }

    #[test]
    fn a_bad_value_is_answered_with_the_valid_ones() {
        assert!(INSTRUCTION_SETS.iter().all(|set| message("sse9", "").contains(set.name)));
        for threads in ["0", "-1", "1.5", "many"] {
            assert!(message("", threads).contains("auto, or a whole number from 1 up"));
        }
    }
}
