"""Checks that today's desk takes each step of a recorded run."""

from support_desk import HERE, build_desk, orders

from depute.testing import assert_replays


def test_a_broken_order_is_refunded_as_recorded() -> None:
    recording = HERE / "refund.json"
    assert_replays(build_desk(orders.recorded_tools(recording)), recording)
