//! A run's transitions, on one thread. The model checker has the interleavings.

use super::race::{Leaving, Race, Stage, User};

fn running() -> Race<&'static str, &'static str> {
    let race = Race::new(Some("stream"), "holds");
    assert!(race.enter(Stage::Running));
    race
}

const NOTHING: Leaving<&str, &str> = Leaving::Release(None, None);

#[test]
fn the_one_winner_learns_how_far_the_function_had_come() {
    for stage in [Stage::AwaitingGil, Stage::Running] {
        let race = Race::<(), ()>::new(None, ());
        assert!(race.enter(stage));
        assert_eq!(race.claim(), Some(stage));
        assert_eq!((race.claim(), race.enter(Stage::Running)), (None, false));
    }
}

#[test]
fn the_stream_goes_on_at_the_answer_and_the_run_ends_at_the_return() {
    let race = running();
    race.claim();
    assert_eq!(race.settle(true, Some(User::Function)), Some("stream"));
    assert_eq!(race.leave(User::Function, false), Leaving::Release(None, Some("holds")));
    assert_eq!(race.end(), None);
}

#[test]
fn a_deferred_run_ends_when_its_pending_is_dropped() {
    let race = running();
    race.defer();
    assert_eq!(race.leave(User::Function, false), NOTHING);
    assert_eq!(race.claim(), Some(Stage::Pending));
    assert_eq!(race.settle(true, Some(User::Pending)), Some("stream"));
    assert_eq!(race.leave(User::Pending, false), Leaving::Release(None, Some("holds")));
}

#[test]
fn a_pending_that_answers_early_releases_the_stream_only_when_the_function_returns() {
    let race = running();
    race.defer();
    race.claim();
    assert_eq!(race.settle(true, Some(User::Pending)), None);
    assert_eq!(race.leave(User::Pending, false), NOTHING);
    let leaving = race.leave(User::Function, false);
    assert_eq!(leaving, Leaving::Release(Some(("stream", true)), Some("holds")));
}

#[test]
fn the_last_to_leave_an_unanswered_run_must_fail_it() {
    for (first, last) in [(User::Function, User::Pending), (User::Pending, User::Function)] {
        let race = running();
        race.defer();
        assert_eq!(
            (race.leave(first, false), race.leave(last, false)),
            (NOTHING, Leaving::Claimed)
        );
    }
}

#[test]
fn a_function_that_fails_does_not_wait_for_its_pending() {
    let race = running();
    race.defer();
    assert_eq!(race.leave(User::Function, true), Leaving::Claimed);
    assert!(race.is_used_by(User::Pending) && race.claim().is_none());
}

#[test]
fn a_waiter_that_comes_late_gets_the_verdict() {
    for succeeded in [false, true] {
        let race = Race::new(None, ());
        race.claim();
        assert_eq!(race.settle(succeeded, None), None);
        assert_eq!(race.attach("stream"), Some(("stream", succeeded)));
    }
}

#[test]
fn a_waiter_that_was_taken_back_is_not_released_again() {
    let race = running();
    assert_eq!((race.detach(), race.detach()), (Some("stream"), None));
    race.claim();
    assert_eq!(race.settle(false, None), None);
}
