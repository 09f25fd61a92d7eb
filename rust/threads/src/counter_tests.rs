//! The index of held work, on one thread. The model checker has the races.

use crate::counter::*;

#[derive(Clone, Debug, PartialEq)]
struct Unconditional(bool);

impl Promise for Unconditional {
    fn is_unconditional(&self) -> bool {
        self.0
    }
}

type Named = Counter<char, Unconditional, &'static str>;

fn holding(waiters: &[(char, u64, Until)]) -> (Named, Vec<WaiterId>) {
    let counter = Named::new(0);
    let watch = |&(name, value, until)| counter.watch(value, until, || name).unwrap();
    let ids = waiters.iter().map(watch).collect();
    (counter, ids)
}

fn woken(change: impl FnOnce(&mut String)) -> String {
    let mut woken = String::new();
    change(&mut woken);
    woken
}

#[test]
fn waiters_are_let_go_by_value_and_then_by_age() {
    let waiters = [('d', u64::MAX), ('b', 3), ('a', 1), ('c', 3)];
    let (counter, _) = holding(&waiters.map(|(name, value)| (name, value, Until::Reached)));
    assert_eq!(counter.lowest_awaited(), Some(1));
    assert_eq!(woken(|it| counter.advance(4, it).unwrap()), "abc");
    assert_eq!(counter.advance(4, &mut String::new()), Err(AdvanceError::DoesNotRise(4)));
    assert_eq!(counter.watch(4, Until::Reached, || 'e').err(), Some(WaitEnd::Reached));
    assert_eq!(woken(|it| counter.advance(u64::MAX, it).unwrap()), "d");
    assert_eq!(counter.lowest_awaited(), None);
}

#[test]
fn a_conditional_promise_stands_for_its_own_value_alone() {
    let (counter, _) =
        holding(&[('a', 1, Until::Promised), ('b', 2, Until::Promised), ('c', 2, Until::Reached)]);
    assert_eq!(woken(|it| counter.promise(2, Unconditional(false), it)), "b");
    assert_eq!(woken(|it| counter.promise(3, Unconditional(true), it)), "a");
    assert_eq!(woken(|it| counter.advance(2, it).unwrap()), "c");
    assert_eq!(counter.promise_for(0), Some((3, Unconditional(true))));
}

#[test]
fn a_failure_hands_back_all_that_were_not_cancelled() {
    let (counter, ids) =
        holding(&[('a', 9, Until::Reached), ('b', 9, Until::Reached), ('c', 5, Until::Promised)]);
    assert_eq!((counter.cancel(ids[0]), counter.cancel(ids[0])), (Some('a'), None));
    assert_eq!(woken(|it| counter.fail("first", it)), "bc");
    assert_eq!(woken(|it| counter.fail("second", it)), "");
    assert_eq!(counter.watch(0, Until::Reached, || 'd').err(), Some(WaitEnd::Failed("first")));
}

#[test]
fn work_that_ends_out_of_order_raises_the_value_once_all_before_it_has_ended() {
    let (counter, _) = holding(&[('a', 1, Until::Reached), ('b', 4, Until::Reached)]);
    for number in [2, 6, 4, 3] {
        assert_eq!(woken(|it| counter.finish(number, it)), "");
    }
    assert_eq!(counter.value(), 0);
    assert_eq!((woken(|it| counter.finish(1, it)), counter.value()), ("ab".into(), 4));
    counter.finish(5, &mut String::new());
    assert_eq!(counter.value(), 6);
}
