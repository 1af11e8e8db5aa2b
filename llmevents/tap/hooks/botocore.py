"""The hook for botocore, and so for boto3. It wraps `URLLib3Session.send`, which is not public."""

from typing import Any

from llmevents.tap.hooks import urllib3
from llmevents.tap.patches import Method, patch, require


def install(library: str) -> None:
    from botocore.httpsession import URLLib3Session

    require(URLLib3Session.send, "request")
    urllib3.install()
    patch(URLLib3Session, "send", _wrap)


def _wrap(send: Method) -> Method:
    def tapped(session: Any, request: Any, *args: Any, **options: Any) -> Any:
        if not (recorder := urllib3.begin_prepared(request)):
            return send(session, request, *args, **options)
        with recorder.sending():
            response = send(session, request, *args, **options)
        content = None
        with recorder.watching("botocore"):
            recorder.response(response.status_code, None, response.headers)
            if request.stream_output:
                response.raw = urllib3.watched(response.raw, recorder)
            else:  # botocore has read the body already.
                content = response.content
        if content is not None:
            recorder.data(content, inflated=False)
            recorder.end()
        return response

    return tapped
