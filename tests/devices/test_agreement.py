"""Users test on the CPU device and run on a GPU, so a program must see the same on both."""

from support.random_programs import compare


def test_random_programs_see_the_same_on_both_devices():
    rounds = [seen for seed in range(25) for seen in compare(seed)]
    # Each way of queuing was compared both with failures and without.
    assert len({(seen["way"], bool(seen["failures"])) for seen in rounds}) == 8
