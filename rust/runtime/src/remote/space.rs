//! Which ranges of the shared file are in use.
//!
//! Ranges are reused, so the file is never much longer than the most that was in use at once. That
//! bounds its memory even where the kernel cannot free a part of a file, as under gVisor.

use std::collections::BTreeMap;

use super::pages::Extent;

pub(super) struct Space {
    /// Where the part of the file starts that has never been used. It holds zeros.
    end: usize,
    /// The length of each free range, by its start. No two of them touch.
    free: BTreeMap<usize, usize>,
}

impl Space {
    pub fn starting_at(start: usize) -> Space {
        Space { end: start, free: BTreeMap::new() }
    }

    /// Takes a range that has never been used.
    pub fn take_zeroed(&mut self, nbytes: usize) -> Extent {
        self.end += nbytes;
        Extent { start: self.end - nbytes, nbytes }
    }

    /// Takes the first free range that is long enough, or that can grow at the end of the file.
    pub fn take(&mut self, nbytes: usize) -> Extent {
        let fits = |(start, length): &(&usize, &usize)| {
            **length >= nbytes || **start + **length == self.end
        };
        let Some((&start, &length)) = self.free.iter().find(fits) else {
            return self.take_zeroed(nbytes);
        };
        self.free.remove(&start);
        if length > nbytes {
            self.free.insert(start + nbytes, length - nbytes);
        }
        self.end = self.end.max(start + nbytes);
        Extent { start, nbytes }
    }

    pub fn put_back(&mut self, Extent { start, nbytes }: Extent) {
        let joined = nbytes + self.free.remove(&(start + nbytes)).unwrap_or(0);
        match self.free.range_mut(..start).next_back() {
            Some((before, length)) if before + *length == start => *length += joined,
            _ => _ = self.free.insert(start, joined),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_never_overlap_and_the_file_stays_short() {
        let (mut space, mut taken) = (Space::starting_at(1), Vec::<Extent>::new());
        for step in 0..10_000 {
            let new = space.take(1 + step * 7919 % 100);
            let is_apart = |it: &Extent| {
                it.start + it.nbytes <= new.start || new.start + new.nbytes <= it.start
            };
            assert!(new.start >= 1 && taken.iter().all(is_apart));
            taken.push(new);
            if taken.len() > 5 {
                space.put_back(taken.remove(step % 5));
            }
        }
        assert!(space.end < 1200, "the file has {} bytes", space.end);
    }

    #[test]
    fn a_range_that_keeps_growing_stays_in_place() {
        let mut space = Space::starting_at(1);
        for nbytes in 1..100 {
            let extent = space.take(nbytes);
            assert_eq!(extent.start, 1);
            space.put_back(extent);
        }
    }
}
