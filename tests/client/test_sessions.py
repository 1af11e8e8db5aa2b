"""What people plug into `requests`: sessions that authenticate, hooks, and vcrpy."""

import dataclasses
import json
import traceback

import pytest
import requests
import vcr
from google.auth.transport.requests import AuthorizedSession
from google.oauth2.credentials import Credentials
from helpers import WAIT, failure_of
from requests_oauthlib import OAuth2Session

from llmevents.testing import Fault, Reply

TOKEN = "token-of-the-session"


def oauth_session(**token):
    return OAuth2Session("id", token={"access_token": TOKEN, "token_type": "Bearer"} | token)


@pytest.fixture(autouse=True)
def _oauth_on_loopback(monkeypatch):
    monkeypatch.setenv("OAUTHLIB_INSECURE_TRANSPORT", "1")


def bearer(request):
    request.headers["Authorization"] = f"Bearer {TOKEN}"
    return request


class Opinionated(requests.Session):
    """As Authlib's does, it authenticates only if it is given no `auth`."""

    def request(self, *args, **options):
        return super().request(*args, timeout=WAIT, **{"auth": bearer} | options)


@pytest.mark.parametrize(
    "make", [lambda: AuthorizedSession(Credentials(TOKEN)), oauth_session, Opinionated]
)
def test_a_session_may_bring_the_credentials_and_they_are_masked(make, llm_server):
    llm_server.add("Hello", Reply.http_error(403, f"{TOKEN} may not"))
    client = llm_server.client("gemini", api_key=None, session=make())
    assert client.stream("Hi").run().text == "Hello"
    assert llm_server.requests[0].headers["authorization"] == f"Bearer {TOKEN}"
    error = failure_of(client.stream("Hi"))
    assert error.error.detail == "*** may not"
    assert TOKEN not in "".join(traceback.format_exception(error))


def test_a_session_may_refresh_its_token_first(llm_server):
    fresh = json.dumps(
        {"access_token": "the-fresh-token", "token_type": "Bearer", "expires_in": 99}
    )
    llm_server.add(Reply.capture(fresh.encode()), Reply.http_error(403, "the-fresh-token may not"))
    session = oauth_session(refresh_token="r", expires_at=1)
    session.auto_refresh_url, session.token_updater = f"{llm_server.url}/token", lambda token: None
    error = failure_of(llm_server.client(session=session).stream("Hi")).error
    assert llm_server.requests[1].headers["authorization"] == "Bearer the-fresh-token"
    assert error.detail == "*** may not"


def test_a_refresh_that_fails_is_not_taken_for_the_models_error(llm_server):
    llm_server.add(Reply.capture(b'{"error": "invalid_grant"}', status=400))
    session = oauth_session(refresh_token="r", expires_at=1)
    session.auto_refresh_url = f"{llm_server.url}/token"
    error = failure_of(llm_server.client(session=session).stream("Hi")).error
    assert "InvalidGrantError" in error.detail and error.status is None


def test_an_adapter_may_delegate_and_need_not_be_hashable(llm_server):
    @dataclasses.dataclass
    class Delegating(requests.adapters.BaseAdapter):
        inner: requests.adapters.HTTPAdapter

        def send(self, request, **settings):
            return self.inner.send(request, **settings)

    llm_server.add(Reply("Hi", fault=Fault.stall_before_headers()))
    session = requests.Session()
    session.mount("http://", Delegating(requests.adapters.HTTPAdapter()))
    with llm_server.client(session=session).stream("Hi").start() as stream:
        assert llm_server.wait_for_request().stalled.wait(WAIT)
    assert stream.message.stop_reason == "cancelled"


def test_a_session_and_its_adapters_are_left_as_they_were(llm_server):
    def state():
        return [dict(vars(each)) for each in (session, *session.adapters.values())]

    llm_server.add("Hi")
    session = requests.Session()
    before = state()
    assert llm_server.client(session=session).chat("Hi").complete
    assert state() == before and not session.get_adapter(llm_server.url).poolmanager.pools


def raise_for_status(response, **_):
    response.raise_for_status()


def raise_own_error(response, **_):
    if not response.ok:
        raise LookupError(response.text)


@pytest.mark.parametrize("hook", [raise_for_status, raise_own_error])
@pytest.mark.parametrize("make", [requests.Session, Opinionated])
def test_a_hook_that_raises_does_not_hide_an_http_error(make, hook, llm_server):
    busy = Reply.http_error(429, headers={"retry-after": "0"})
    llm_server.add(busy, "Hello", Reply.http_error(400, "their words"))
    session = make()
    session.hooks["response"].append(hook)
    client = llm_server.client(session=session)
    assert client.stream("Hi").run().text == "Hello"
    error = failure_of(client.stream("Hi")).error
    assert (error.kind, error.status, error.detail) == ("bad_request", 400, "their words")


def test_a_hook_that_raises_on_success_is_not_called_unsent(llm_server):
    llm_server.add("Hello")
    session = requests.Session()
    session.hooks["response"].append(lambda response, **_: {}["x-cost"])
    error = failure_of(llm_server.client(session=session).stream("Hi")).error
    assert "after a request was sent: KeyError" in error.detail and not error.retryable


@pytest.mark.parametrize("options", [{}, {"gzip": True}, {"transfer": "close"}], ids=str)
def test_vcrpy_records_and_replays(options, llm_server, tmp_path):
    llm_server.add(Reply("Hello there", **options))

    def requests_made(client, cassette, **settings):
        before = len(llm_server.requests)
        with vcr.use_cassette(str(tmp_path / cassette), **settings):
            assert client.stream("Hi").run().text == "Hello there"
        return len(llm_server.requests) - before

    used = llm_server.client()
    used.stream("Hi").run()
    assert requests_made(llm_server.client(), "a") == 1
    assert requests_made(llm_server.client(), "a", record_mode="none") == 0
    assert requests_made(used, "a", record_mode="none") == 0
    assert requests_made(used, "b") == 1
    assert used.stream("Hi").run().complete and len(llm_server.requests) == 4


def test_a_call_that_a_cassette_lacks_is_not_sent(llm_server, tmp_path):
    llm_server.add("Hello")
    client = llm_server.client()
    client.chat("Hi")
    with vcr.use_cassette(str(tmp_path / "empty"), record_mode="none"):
        error = failure_of(client.stream("Hi")).error
    assert "CannotOverwriteExistingCassette" in error.detail and len(llm_server.requests) == 1
