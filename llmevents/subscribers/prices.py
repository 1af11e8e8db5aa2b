"""Works out what a call cost, from the price list that ships inside `genai-prices`."""

from datetime import UTC, datetime
from decimal import Decimal

from llmevents import Message
from llmevents.helpers import needs

# These are that package's ids for our providers. Any other provider has no price. The package is
# never left to choose one, since it would give a local model the price of a vendor that hosts it.
VENDORS: dict[str | None, str] = {
    "anthropic": "anthropic",
    "azure": "azure",
    "bedrock": "aws",
    "deepseek": "deepseek",
    "gemini": "google",
    "groq": "groq",
    "mistral": "mistral",
    "openai": "openai",
    "openai-chat": "openai",
    "openrouter": "openrouter",
    "vertex": "google",
    "vertex-anthropic": "google",
    "xai": "x-ai",
}


class PriceList:
    """Making one imports `genai-prices`, so that its absence is seen before any call is made."""

    def __init__(self) -> None:
        with needs("genai-prices", "CallRecorder(prices=True)"):
            import genai_prices
        self._package = genai_prices

    def cost(self, reply: Message, asked_for: str | None, time: float) -> Decimal | None:
        """Return the dollars that `reply` cost at `time`, or `None` if that is not known."""
        usage, vendor = reply.usage, VENDORS.get(reply.provider)
        # Every request has some input, so a count of 0 is a gateway's placeholder.
        if vendor is None or not usage.input_tokens or usage.output_tokens is None:
            return None
        counts = self._package.Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            cache_write_1h_tokens=usage.cache_write_1h_tokens,
            output_reasoning_tokens=usage.reasoning_tokens,
        )
        for model in filter(None, _billed_models(reply, asked_for)):
            try:
                price = self._package.calc_price(
                    counts,
                    model.removeprefix("models/"),  # Gemini takes and gives both spellings.
                    provider_id=vendor,
                    genai_request_timestamp=datetime.fromtimestamp(time, UTC),
                )
            except LookupError:
                continue
            except ValueError:  # The counts contradict each other.
                return None
            # The package gives 0 for a model that it lists without a price for tokens.
            return price.total_price or None
        return None


def _billed_models(reply: Message, asked_for: str | None) -> list[str | None]:
    """Return the names under which to look the reply up, in order."""
    if reply.provider == "bedrock":  # Only the requested id tells a global from a regional price.
        return [asked_for, reply.model]
    # The requested name is no fallback for an unlisted model that answered. It may be an Azure
    # deployment, which can be called anything, or a name that a local server ignores.
    return [reply.model or asked_for]
