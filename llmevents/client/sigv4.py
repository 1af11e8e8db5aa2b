"""Signs Bedrock requests with the AWS credentials that botocore finds."""

from typing import TYPE_CHECKING

from llmevents.values.errors import ConfigError, needs

if TYPE_CHECKING:
    import requests

with needs("botocore", "Bedrock without a key in AWS_BEARER_TOKEN_BEDROCK"):
    import botocore.auth
    import botocore.awsrequest
    import botocore.exceptions
    import botocore.session


def configured_region() -> str | None:
    """From the AWS profile."""
    try:
        region: str | None = botocore.session.get_session().get_config_variable("region")
    except botocore.exceptions.BotoCoreError as error:
        raise ConfigError(f"the AWS configuration cannot be read: {error}") from None
    return region


class SigV4:
    """A `requests` auth. Each attempt is signed afresh, with credentials that may refresh."""

    def __init__(self, region: str, service: str = "bedrock") -> None:
        self._region, self._service = region, service
        try:
            self._credentials = botocore.session.get_session().get_credentials()
        except botocore.exceptions.BotoCoreError as error:
            raise ConfigError(f"the AWS credentials cannot be read: {error}") from None
        if self._credentials is None:
            raise ConfigError(
                "bedrock needs a key or AWS credentials: set AWS_BEARER_TOKEN_BEDROCK, "
                "pass api_key=, or configure an AWS profile"
            )

    def __call__(self, request: "requests.PreparedRequest") -> "requests.PreparedRequest":
        headers = {"Content-Type": request.headers["Content-Type"]}
        signed = botocore.awsrequest.AWSRequest("POST", request.url, headers, request.body)
        credentials = self._credentials.get_frozen_credentials()
        botocore.auth.SigV4Auth(credentials, self._service, self._region).add_auth(signed)
        request.headers.update(signed.headers.items())
        return request
