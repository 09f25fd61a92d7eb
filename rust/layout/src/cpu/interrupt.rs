//! Asks a long copy's caller, now and then, whether to go on.

use std::time::{Duration, Instant};

use anyhow::Result;

const INTERVAL: Duration = Duration::from_millis(20);

pub struct Interrupt<'a> {
    check: &'a dyn Fn() -> Result<()>,
    /// Unset until the first poll, so that a short copy does not read the clock.
    asked: Option<Instant>,
}

impl<'a> Interrupt<'a> {
    pub fn new(check: &'a dyn Fn() -> Result<()>) -> Interrupt<'a> {
        Interrupt { check, asked: None }
    }

    /// Returns whether the caller was asked.
    pub fn poll(&mut self) -> Result<bool> {
        if self.asked.get_or_insert_with(Instant::now).elapsed() < INTERVAL {
            return Ok(false);
        }
        (self.check)()?;
        // The check may have waited for the GIL, and that time did no copying.
        self.asked = Some(Instant::now());
        Ok(true)
    }
}
