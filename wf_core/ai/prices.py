"""Charges a call for what a model has used, at the prices of `genai-prices` or the user's."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal

from genai_prices.types import ModelPrice
from pydantic_ai import ModelResponse, RequestUsage, RunUsage
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from wf_core.errors import StopRun
from wf_core.runtime.context import RuntimeContext, charge_bill, has_max_cost
from wf_core.services.replies import Bill, no_usage, share_paid, unknown_price

Prices = Mapping[str, ModelPrice]


def models_in(model: Model) -> list[Model]:
    """The models that may really serve a request to this one."""
    if isinstance(model, WrapperModel):
        return models_in(model.wrapped)
    if isinstance(model, FallbackModel):
        return [each for inner in model.models for each in models_in(inner)]
    return [model]


def require_price(context: RuntimeContext, model: Model, prices: Prices) -> None:
    """Under a `max_cost`, stop the run before it pays a price that it cannot count."""
    for each in models_in(model) if has_max_cost(context) else ():
        if _price_of(_empty_response(each, RequestUsage()), prices) is None:
            raise StopRun(_unknown_price(each.model_name))


def charge_response(
    context: RuntimeContext, model: Model, response: ModelResponse, prices: Prices
) -> None:
    """This also sets the response's cost, for pydantic-ai's own limits."""
    for attempt in response.failed_attempts or ():  # A fallback may reject a paid response.
        if attempt.usage is not None:
            rejected = ModelResponse(
                [],
                usage=attempt.usage,
                model_name=attempt.model_name,
                provider_name=attempt.provider_name,
            )
            charge_response(context, model, rejected, prices)
    usage, candidates = response.usage, [response]
    asked = _asked_model(models_in(model), response)
    if asked is not None:
        candidates.append(_empty_response(asked, usage))
        candidates[-1].provider_details = response.provider_details
    given = [each for each in candidates if each.model_name in prices]
    if given or usage.cost is None:
        costs = (_price_of(each, prices) for each in given or candidates)
        usage.cost = next((cost for cost in costs if cost is not None), None)
    charge_usage(context, usage, response.model_name or model.model_name)


def _asked_model(models: list[Model], response: ModelResponse) -> Model | None:
    """Which model has given a response. A server may answer under another name.

    A `FallbackModel` tries its models in order, and lists those that have failed.
    """
    if len(models) == 1:
        return models[0]
    name = response.model_name or ""
    named = [each for each in models if name.startswith(each.model_name)]
    if named:
        return max(named, key=lambda each: len(each.model_name))
    failed = len(response.failed_attempts or ())
    return models[failed] if response.parts and failed < len(models) else None


def charge_usage(context: RuntimeContext, usage: RequestUsage | RunUsage, model_name: str) -> None:
    problem = ""
    if usage.unmeasured_requests and not usage.cost:
        problem = no_usage(model_name)
    elif usage.cost is None:
        problem = _unknown_price(model_name)
    charge_bill(context, Bill(usage.cost, usage.total_tokens or None, problem), usage)


def _unknown_price(name: str) -> str:
    return f"{unknown_price(name)} {remedy_for(name)}"


def remedy_for(name: str) -> str:
    return f'Give Durability(prices={{"{name}": ModelPrice(input_mtok=, output_mtok=)}}).'


def _empty_response(model: Model, usage: RequestUsage) -> ModelResponse:
    return ModelResponse(
        [],
        usage=usage,
        model_name=model.model_name,
        provider_name=model.system,
        provider_url=model.base_url,
    )


def _price_of(response: ModelResponse, prices: Prices) -> Decimal | None:
    """None if it is not known. The response is paid for, so that must not fail its call."""
    given = prices.get(response.model_name or "")
    with suppress(LookupError, ValueError):
        if given is not None:
            return given.calc_price(response.usage)["total_price"] * share_paid(response)
        return response.cost().total_price if response.model_name else None
    return None
