"""What a call cost, with the real `genai-prices`, and what other readers of `Usage` do with it."""

import decimal
import json
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal

import attrs
import pytest
from audit_helpers import events_of, replayed, write
from genai_prices.data import providers
from helpers import WAIT, outcome_of, run_python
from web_helpers import SyncEvents

from llmevents import Usage
from llmevents.cli import main
from llmevents.client.providers import PROVIDERS
from llmevents.subscribers import CallRecorder, EventLogger, Totals
from llmevents.subscribers.prices import VENDORS
from llmevents.testing import Fault, Reply
from llmevents.web import SSEBody

COUNTS = Usage(input_tokens=1000, output_tokens=100)
STATED = attrs.evolve(COUNTS, cache_write_tokens=9, cache_write_1h_tokens=4, cost=Decimal("0.25"))
SONNET = "claude-sonnet-4-5-20250929"
NOON = datetime(2026, 1, 5, 12, tzinfo=UTC).timestamp()


def call(provider="anthropic", asked=SONNET, answered=SONNET, usage=COUNTS, time=NOON):
    *events, end = events_of(Reply("Hi").stream(provider=provider, model=asked))
    end = attrs.evolve(end, message=attrs.evolve(end.message, model=answered, usage=usage))
    return [attrs.evolve(event, time=time) for event in (*events, end)]


def hear(recorder, *calls):
    for events in calls:
        for event in events:
            recorder.on_any(event)
    return recorder


def cost_of(events, prices=True):
    hear(CallRecorder((records := []).append, prices=prices), events)
    (record,) = records
    assert isinstance(record.cost, Decimal | None)
    return record.cost


@pytest.mark.parametrize("prices", [None, False, True, lambda record: 1 / 0])
@pytest.mark.parametrize("stated", [Decimal("0.25"), Decimal(0)])
def test_the_providers_own_figure_wins(prices, stated):
    assert cost_of(call(usage=attrs.evolve(COUNTS, cost=stated)), prices) == stated


def test_there_are_no_prices_unless_asked_for():
    assert cost_of(call(), None) is cost_of(call(), False) is None


@pytest.mark.parametrize(
    ("provider", "asked", "answered", "dollars"),
    [
        ("anthropic", "an-alias", SONNET, "0.0045"),
        ("anthropic", SONNET, None, "0.0045"),
        ("vertex-anthropic", "claude-sonnet-4-5@20250929", None, "0.0045"),
        ("openai", "gpt-4o", "gpt-4o-2024-08-06", "0.0035"),
        ("openai-chat", "gpt-4o", "gpt-4o-mini", "0.00021"),
        ("azure", "gpt-4o", "gpt-4o-mini-2024-07-18", "0.00021"),
        ("gemini", "models/gemini-2.5-flash", None, "0.00055"),
        ("vertex", "gemini-2.5-flash", "gemini-2.5-flash", "0.00055"),
        ("bedrock", f"global.anthropic.{SONNET}-v1:0", SONNET, "0.0045"),
        ("bedrock", f"us.anthropic.{SONNET}-v1:0", None, "0.00495"),
        ("bedrock", "arn:aws:bedrock:us-east-1:1:application-inference-profile/a", None, None),
        ("azure", "gpt-4o", "an-unlisted-model", None),
        ("openai-chat", "gpt-4o", "llama-3.gguf", None),
        ("openai", "whisper-1", None, None),
        ("openai", None, None, None),
    ],
)
def test_which_price_applies(provider, asked, answered, dollars):
    assert cost_of(call(provider, asked, answered)) == (dollars and Decimal(dollars))


@pytest.mark.parametrize(
    "provider", ["ollama", "vllm", "llama-cpp", "openai-compatible", "my-openai-proxy", None]
)
def test_a_local_or_unknown_server_never_gets_a_vendors_price(provider):
    assert cost_of(call(provider, "gpt-4o", "gpt-4o")) is None


def test_every_provider_has_been_considered():
    unlisted = {"ollama", "vllm", "llama-cpp", "openai-compatible", "dashscope"}
    assert PROVIDERS.keys() - VENDORS.keys() == unlisted
    assert set(VENDORS.values()) <= {provider.id for provider in providers}


@pytest.mark.filterwarnings("error")  # The package warns of a count whose name it does not know.
def test_each_kind_of_token_has_its_own_price():
    usage = attrs.evolve(
        COUNTS,
        cache_read_tokens=500,
        cache_write_tokens=300,
        cache_write_1h_tokens=100,
        reasoning_tokens=60,
    )
    millionths = 200 * 3 + 500 * Decimal("0.3") + 200 * Decimal("3.75") + 100 * 6 + 100 * 15
    assert cost_of(call(usage=usage)) == millionths / 10**6


def test_the_price_is_that_at_the_time_of_the_call():
    times = [datetime(2025, month, 1, tzinfo=UTC).timestamp() for month in (5, 7)]
    calls = [call("openai", "o3", "o3", time=time) for time in times]
    assert list(map(cost_of, calls)) == [Decimal("0.014"), Decimal("0.0028")]
    assert cost_of(calls[0][-1:]) == Decimal("0.014")  # The start was missed.


@pytest.mark.parametrize(
    "usage",
    [
        Usage(),
        Usage(input_tokens=1000),
        Usage(output_tokens=100),
        Usage(input_tokens=0, output_tokens=100),
        attrs.evolve(COUNTS, cache_read_tokens=5000),
    ],
)
def test_counts_that_are_missing_or_impossible_give_no_cost(usage):
    assert cost_of(call(usage=usage)) is None


def test_a_reply_that_broke_off_is_not_priced_by_its_early_counts(llm_server, bus):
    bus.subscribe(CallRecorder((records := []).append, prices=True))
    for options in ({}, {"stop_reason": "length"}, {"fault": Fault.cut()}):
        llm_server.add(Reply("Hi", usage=COUNTS, model=SONNET, **options))
        outcome_of(llm_server.client("anthropic", bus=bus).stream("Hi"))
    assert [record.cost for record in records] == [Decimal("0.0045"), Decimal("0.0045"), None]
    assert records[-1].usage.output_tokens == 1


def test_a_total_with_an_unknown_cost_does_not_pass_for_the_bill():
    recorder = CallRecorder(prices=True)

    def after(usage):
        totals = hear(recorder, call(usage=usage)).totals[SONNET]
        assert totals.usage.cost is None
        return totals.cost, totals.known_cost, totals.unpriced

    assert after(STATED) == (Decimal("0.25"), Decimal("0.25"), 0)
    with decimal.localcontext(prec=2):
        assert after(COUNTS) == (Decimal("0.2545"), Decimal("0.2545"), 0)
    assert after(Usage()) == (None, Decimal("0.2545"), 1)
    assert after(STATED) == (None, Decimal("0.5045"), 1)
    assert recorder.totals[SONNET].usage.cache_write_1h_tokens == 8
    unknown = hear(CallRecorder(), call()).totals[SONNET]
    assert (unknown.cost, unknown.known_cost, Totals().cost) == (None, None, None)


@pytest.mark.parametrize(
    ("returned", "cost"), [(0.1, Decimal("0.1")), (0, 0), (Decimal(2), 2), (None, None)]
)
def test_a_function_of_the_users(returned, cost):
    assert cost_of(call(), lambda record: returned) == cost


@pytest.mark.parametrize(
    "result", [lambda: 1 / 0, lambda: "1", lambda: True, lambda: -1, lambda: float("nan")]
)
def test_a_function_that_fails_is_reported_and_loses_no_record(result):
    recorder = CallRecorder((records := []).append, prices=lambda record: result())
    with pytest.raises((ZeroDivisionError, ValueError)):
        hear(recorder, call())
    assert (records[0].cost, recorder.totals[SONNET].unpriced) == (None, 1)


def test_the_users_functions_run_outside_the_lock():
    with ThreadPoolExecutor(1) as pool:

        def read_totals(record):
            return len(pool.submit(lambda: recorder.totals).result(WAIT))

        recorder = CallRecorder(read_totals, prices=read_totals)
        assert hear(recorder, call()).totals[SONNET].cost == 0


def test_mistakes_are_seen_at_once(monkeypatch):
    async def price(record): ...

    for wrong in (price, {"m": 1}, 1):
        with pytest.raises(TypeError, match="prices must be a plain function"):
            CallRecorder(prices=wrong)
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    with pytest.raises(ImportError, match="pip install genai-prices"):
        CallRecorder(prices=True)


def test_pricing_opens_no_socket_and_starts_no_thread():
    code = """
import sys, threading
from llmevents.subscribers import CallRecorder
from llmevents.testing import Reply
stream, used = Reply("Hi", model="gpt-4o").stream(provider="openai"), []
sys.addaudithook(lambda name, arguments: name.startswith("socket.") and used.append(name))
stream.subscribe(CallRecorder(lambda call: print(call.cost), prices=True))
stream.run()
print(used, threading.active_count())
"""
    done = run_python("-c", code)
    assert done.stdout.split() == ["0.000075", "[]", "1"], done.stderr


def test_the_logger_has_the_cost(caplog):
    caplog.set_level(logging.INFO)
    hear(EventLogger(content=True), call()[-1:], call(usage=STATED)[-1:])
    plain, stated = caplog.records
    assert plain.llm_cost is None and "cost=" not in plain.getMessage()
    assert 'cache_write_1h_tokens=4 cost="0.25"' in stated.getMessage()
    json.dumps({name: value for name, value in vars(stated).items() if name.startswith("llm_")})


@pytest.mark.parametrize("protocol", ["llmevents", "ag-ui", "ai-sdk"])
def test_a_web_body_takes_a_cost(protocol):
    plain, stated = (
        b"".join(SSEBody(SyncEvents(call(usage=usage)), protocol=protocol))
        for usage in (COUNTS, STATED)
    )
    assert b"0.25" not in plain and (protocol == "ag-ui" or b'"cost":"0.25"' in stated)
    assert stated.count(b"data: ") == plain.count(b"data: ")


def test_the_audit_log_and_its_commands_take_a_cost(tmp_path, capsys):
    write(path := tmp_path / "log.jsonl", [*call(usage=STATED), *call()])
    assert cost_of(replayed(path)[:5], None) == Decimal("0.25")
    for action in (["list"], ["show"], ["stats"], ["replay", "--json"]):
        assert main(["audit", *action, str(path)]) == 0
    assert '"0.25"' in capsys.readouterr().out
