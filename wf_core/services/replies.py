"""What a model's reply has cost. The prices are those of `genai-prices`, if that is installed."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Final, Protocol

from pydantic import BaseModel

from wf_core.errors import StopRun
from wf_core.handlers.jobs import Priced
from wf_core.values import Json

# By a field of the usage: the provider and the API, as `genai-prices` names them, and the fields
# whose sum is all the tokens. The first that fits applies.
_ANTHROPIC_TOKENS: Final = (
    *("input_tokens", "output_tokens"),
    *("cache_creation_input_tokens", "cache_read_input_tokens"),
)
_APIS: Final = {
    "promptTokenCount": ("google", "default", ("totalTokenCount",)),
    "inputTokens": ("aws", "default", ("totalTokens",)),
    "completion_tokens": ("openai", "chat", ("prompt_tokens", "completion_tokens")),
    "prompt_tokens": ("openai", "embeddings", ("prompt_tokens",)),
    "total_tokens": ("openai", "responses", ("total_tokens",)),
    "input_tokens": ("anthropic", "default", _ANTHROPIC_TOKENS),
}
CHARACTERS_PER_TOKEN: Final = 4
_USUAL_OUTPUT_TOKENS: Final = 1000
# These choose among a model's prices.
_PRICE_FIELDS: Final = ("service_tier", "speed")
# OpenAI, Anthropic and Google all take this share off the price of a request in a batch job.
JOB_DISCOUNT: Final = 0.5
_GIVE_PRICE: Final = "Give charge(reply, price=ModelPrice(input_mtok=, output_mtok=))."


class Price(Protocol):
    """A `genai_prices.types.ModelPrice`."""

    def calc_price(self, usage: Any) -> Any: ...


@dataclass(frozen=True)
class Bill:
    """Without a `cost`, `problem` says why it is not known, and the remedy."""

    cost: Decimal | None
    tokens: int | None
    problem: str = ""


def responses_in(reply: Any) -> list[Any]:
    """The result of a pydantic-ai agent stands for its model's responses."""
    if not hasattr(reply, "new_messages"):
        return [reply]
    return [message for message in reply.new_messages() if message.kind == "response"]


def bill_of(reply: Any, price: Price | None, *, in_job: bool = False) -> Bill:
    """Raises `TypeError` for what is no reply. A reply is paid for, so nothing else may raise."""
    if getattr(reply, "kind", None) == "response" and hasattr(reply, "cost"):
        return _bill_of_agent(reply, price)
    data = _as_json(reply)
    usage = data.get("usage") or data.get("usageMetadata")
    name = str(data.get("model") or data.get("modelVersion") or "")
    field = next(
        (f for f in _APIS if isinstance(usage, Mapping) and usage.get(f) is not None), None
    )
    if usage is None or field is None:
        return Bill(None, None, no_usage(name))
    provider, api, token_fields = _APIS[field]
    tokens = sum(count for each in token_fields if isinstance(count := usage.get(each), int))
    if price is None and isinstance(billed := usage.get("cost"), int | float) and billed >= 0:
        return Bill(Decimal(repr(billed)), tokens)  # OpenRouter says what it has charged.
    try:
        import genai_prices
    except ModuleNotFoundError:
        return Bill(None, tokens, "prices come from the package genai-prices. Install it.")
    with suppress(LookupError, ValueError, TypeError):
        # Without a model's name, it reads the usage also of a model that it does not know.
        unnamed = {key: data[key] for key in ("usage", "usageMetadata") if key in data}
        used = genai_prices.extract_usage(unnamed, provider_id=provider, api_flavor=api).usage
        if price is not None:
            return Bill(price.calc_price(used)["total_price"], tokens)
        about = {key: text for key in _PRICE_FIELDS if (text := data.get(key) or usage.get(key))}
        about |= {"processing": "batch"} if in_job else {}
        # One client may be used for another provider's models, so the name decides first.
        for seller in (None, provider):
            with suppress(LookupError):
                found = genai_prices.calc_price(used, name, provider_id=seller, price_context=about)
                return Bill(found.total_price, tokens)
    return Bill(None, tokens, f"{unknown_price(name)} {_GIVE_PRICE}")


def priced_in_job(value: Any, reply: Json, price: Price | None, remedy: str) -> Priced:
    """A result of a batch job. `price` is the ordinary one, and `remedy` says how to give that."""
    ordinary = bill_of(reply, price)
    if ordinary.cost is None:
        problem = ordinary.problem.replace(_GIVE_PRICE, remedy)
        return Priced(value, 0.0, 0.0, ordinary.tokens or 0, problem)
    whole = float(ordinary.cost)
    cost = whole if price is not None else float(bill_of(reply, None, in_job=True).cost or 0)
    cost = cost if cost < whole else whole * (1 - JOB_DISCOUNT)
    return Priced(value, cost, whole - cost, ordinary.tokens or 0)


def estimate_in_job(
    model: str, request: str, most_output: object, price: Price | None, remedy: str
) -> float:
    """What a request should cost in a batch job. Raises `StopRun` if the price is not known."""
    output = most_output if isinstance(most_output, int) else _USUAL_OUTPUT_TOKENS
    usage = {"prompt_tokens": len(request) // CHARACTERS_PER_TOKEN, "completion_tokens": output}
    priced = priced_in_job(None, {"model": model, "usage": usage}, price, remedy)
    if priced.problem:
        raise StopRun(f"{priced.problem} Or run it without max_cost.")
    return priced.cost


def share_paid(response: Any) -> Decimal:
    """Of the ordinary price, for a response of pydantic-ai."""
    is_in_job = (response.provider_details or {}).get("processing") == "batch"
    return Decimal(1 - JOB_DISCOUNT if is_in_job else 1)


def _bill_of_agent(response: Any, price: Price | None) -> Bill:
    usage, cost = response.usage, None
    with suppress(LookupError, ValueError, AssertionError):
        if price is not None:
            cost = price.calc_price(usage)["total_price"] * share_paid(response)
        else:
            cost = response.cost().total_price if usage.cost is None else usage.cost
    problem = f"{unknown_price(response.model_name)} {_GIVE_PRICE}"
    return Bill(cost, usage.total_tokens, problem if cost is None else "")


def unknown_price(model_name: str | None) -> str:
    model = f'the model "{model_name}"' if model_name else "a reply that names no model"
    return f"the price of {model} is not known."


def no_usage(model_name: str) -> str:
    return f'the reply of "{model_name or "a model"}" has no usage, so its cost cannot be counted.'


def _as_json(reply: object) -> Json:
    """Only the fields at the top that say what was used. An embedding's vectors are not copied."""
    if isinstance(reply, Mapping):
        return dict(reply)
    if not isinstance(reply, BaseModel):
        raise TypeError(
            f"charge() was given a {type(reply).__name__}. Give it an amount, or a model's reply "
            "as its client returns it or as a dict."
        )
    wanted = {"usage", "usage_metadata", "model", "model_version", *_PRICE_FIELDS}
    return reply.model_dump(
        mode="json", include=wanted, by_alias=True, exclude_none=True, warnings=False
    )
