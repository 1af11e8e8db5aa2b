"""The channel, as a producer sees it."""

import threading

from helpers import WAIT

from llmevents import Bus, TextDelta
from llmevents.bus.bus import open_channel
from llmevents.delivery import ThreadDelivery

FIRST, SECOND = (TextDelta("s", seq, 0.0, 0, "x") for seq in (2, 3))


def test_a_full_queue_is_returned_and_not_waited_for():
    bus, released = Bus(), threading.Event()
    subscription = bus.subscribe(lambda e: released.wait(WAIT), via=ThreadDelivery(max_pending=1))
    channel = open_channel(bus, "s")
    channel.send(FIRST)
    result = channel.send(SECOND)
    assert (result.fatal, len(result.full)) == (None, 1)
    released.set()
    assert subscription.flush(WAIT) and not result.full[0].is_full()


def test_a_critical_error_is_returned_after_all_have_had_the_event():
    bus, heard = Bus(), []
    bus.subscribe(heard.append)
    bus.subscribe(lambda event: 1 / 0, critical=True)
    assert isinstance(open_channel(bus, "s").send(FIRST).fatal, ZeroDivisionError)
    assert heard == [FIRST]


def test_sending_an_event_again_repeats_nothing():
    bus, heard = Bus(), []
    bus.subscribe(heard.append)
    channel = open_channel(bus, "s")
    assert [channel.send(event) for event in (FIRST, FIRST, SECOND)] == [None] * 3
    assert heard == [FIRST, SECOND]


def test_two_channels_with_one_id_keep_their_own_subscribers_apart():
    bus, heard = Bus(), []
    one, other = open_channel(bus, "s"), open_channel(bus, "s")
    one.subscribe(heard.append, [("any", heard.append)])
    one.send(FIRST), other.send(SECOND)
    assert heard == [FIRST]
