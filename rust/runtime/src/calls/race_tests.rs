//! The race with the timeout, on one thread. The model checker has the interleavings.

use super::race::{Race, Stage};

#[test]
fn the_one_winner_learns_how_far_the_function_had_come() {
    for stage in [Stage::Queued, Stage::AwaitingGil, Stage::Running] {
        let race = Race::<()>::new();
        assert_eq!(race.advance(stage), Some(Stage::Queued));
        assert!(race.is_open());
        assert_eq!(race.claim(), Some(stage));
        assert_eq!((race.claim(), race.advance(Stage::Running)), (None, None));
        assert!(!race.is_open() && !race.is_settled());
        race.settle(true);
        assert!(race.is_settled() && race.claim().is_none());
    }
}

#[test]
fn a_waiter_that_comes_while_the_outputs_are_written_goes_to_the_winner() {
    let race = Race::new();
    race.claim();
    assert_eq!(race.attach("stream"), None);
    assert!(race.has_waiter());
    assert_eq!(race.settle(true), Some("stream"));
    assert!(!race.has_waiter());
}

#[test]
fn a_waiter_that_comes_late_gets_the_verdict() {
    for succeeded in [false, true] {
        let race = Race::new();
        race.claim();
        assert_eq!(race.settle(succeeded), None);
        assert_eq!(race.attach("stream"), Some(("stream", succeeded)));
        assert!(!race.has_waiter());
    }
}

#[test]
fn a_waiter_that_was_taken_back_is_not_released_again() {
    let race = Race::new();
    race.attach("stream");
    assert_eq!((race.detach(), race.detach()), (Some("stream"), None));
    assert_eq!(race.claim(), Some(Stage::Queued));
    assert_eq!(race.settle(false), None);
}
