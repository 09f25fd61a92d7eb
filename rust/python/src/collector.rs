//! Showing Python's cycle collector the objects that runtime values hold.

#[derive(Default)]
pub struct Claims;
