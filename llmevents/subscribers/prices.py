"""Works out what a call cost, from the price list that ships inside `genai-prices`."""

import functools
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

from llmevents import AdvisorUsage, ModelStep, Usage
from llmevents.helpers import DOLLARS, needs, unknown_name

# These are that package's ids for our providers. Any other provider has no price. The package is
# never left to choose one, since it would give a local model the price of a vendor that hosts it.
VENDORS: dict[str | None, str] = {
    "anthropic": "anthropic",
    "azure": "azure",
    "bedrock": "aws",
    "deepseek": "deepseek",
    "gemini": "google",
    "gemini-interactions": "google",
    "groq": "groq",
    "mistral": "mistral",
    "openai": "openai",
    "openai-chat": "openai",
    "openrouter": "openrouter",
    "vertex": "google",
    "vertex-anthropic": "google",
    "xai": "x-ai",
}


_COUNTS = ("input", "output", "cache_read", "cache_write", "cache_write_1h")
PricedAs = str | Mapping[str, str] | None


class PriceList:
    """Making one imports `genai-prices`, so that its absence is seen before any call is made."""

    def __init__(self, priced_as: PricedAs) -> None:
        with needs("genai-prices", "CallRecorder(prices=True)"):
            import genai_prices
        self._package = genai_prices
        self._priced_as = dict(priced_as) if isinstance(priced_as, Mapping) else {"*": priced_as}
        for provider in filter(None, self._priced_as.values()):
            if provider not in VENDORS:
                raise unknown_name("provider with list prices", provider, filter(None, VENDORS))

    def cost(self, call: ModelStep) -> Decimal | None:
        """Return the dollars that a call cost at its time, or `None` if that is not known."""
        reply, server = call.message, call.server or ""
        names = server, urlsplit(f"//{server}").hostname or "", reply.provider or "", "*"
        provider = next(filter(None, map(self._priced_as.get, names)), reply.provider)
        usage, vendor = reply.usage, VENDORS.get(provider)
        # Every request has some input, so a count of 0 is a gateway's placeholder.
        if vendor is None or not usage.input_tokens or usage.output_tokens is None:
            return None
        if (usage.total_tokens or 0) > usage.input_tokens + usage.output_tokens:
            return None  # Some tokens are of a kind that the provider has not named.
        asked_for = call.model or reply.model
        # On Bedrock, only the requested id tells a global from a regional price. Elsewhere the
        # requested name is no fallback: it may be a deployment's, which can be called anything.
        models = [asked_for, reply.model] if provider == "bedrock" else [reply.model or asked_for]
        time = datetime.fromtimestamp(call.started or call.ended or 0, UTC)
        own = (self._price(usage, model, vendor, time, usage.tier) for model in models)
        costs = [next(filter(None, own), None)]
        # A fast mode is not the advisor's, and whether any other tier applies to it is not known.
        tier = None if usage.tier == "fast" else usage.tier
        costs += [self._price(each, each.model, vendor, time, tier) for each in usage.advisors]
        known = [cost for cost in costs if cost is not None]
        return functools.reduce(DOLLARS.add, known) if len(known) == len(costs) else None

    def _price(
        self,
        usage: Usage | AdvisorUsage,
        model: str | None,
        vendor: str,
        time: datetime,
        tier: str | None,
    ) -> Decimal | None:
        counts = {f"{name}_tokens": getattr(usage, f"{name}_tokens") for name in _COUNTS}
        counts["output_reasoning_tokens"] = getattr(usage, "reasoning_tokens", None)

        def price(context: dict[str, Any]) -> Decimal:
            total: Decimal = self._package.calc_price(
                self._package.Usage(**counts),
                (model or "").removeprefix("models/"),  # Gemini takes and gives both spellings.
                provider_id=vendor,
                genai_request_timestamp=time,
                price_context=context,
            ).total_price
            return total

        try:
            # The package gives 0 for a model that it lists without a price for tokens.
            standard = price({}) or None
            if tier is None or standard is None:
                return standard
            # For a tier that it does not know, it gives the standard price, which would be wrong.
            found = (price({key: tier}) for key in ("service_tier", "speed", "processing"))
            return next((each for each in found if each != standard), None)
        except (LookupError, ValueError):  # It is not listed, or its counts contradict each other.
            return None
