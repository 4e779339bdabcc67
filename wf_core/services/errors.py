"""What a client's exception means for its call.

`signals_of` translates it into what a handler could have raised itself: `RetryAfter`, `StopRun` or
`PermanentError`. The engine acts on that, and the caller still gets the client's own exception.
`is_passing` says whether a failure may be a part of an outage.
"""

from __future__ import annotations

import re
from typing import Final

from wf_core.errors import PermanentError, RetryAfter, StopRun, causes_of, members_of, text_of
from wf_core.services.responses import Response, class_names, response_in


class Busy(RetryAfter):
    """A service has no room now. Without `is_timed`, it has not said for how long."""

    def __init__(self, seconds: float | None, response: Response, *, is_over_limit: bool) -> None:
        super().__init__(seconds or 0)
        self.is_timed = seconds is not None
        self.response = response
        # False for an overload, which calling less often would not have avoided.
        self.is_over_limit = is_over_limit

    def __str__(self) -> str:
        return super().__str__() if self.is_timed else "was told that the service is busy"


class Unusable(PermanentError):
    """The reply is paid for and of no use, and the same request would get the same."""


_WRONG_REQUEST: Final = (400, 413, 422)
_ALL_MODELS_FAILED: Final = "pydantic_ai.FallbackExceptionGroup"
_UNUSABLE_REPLIES: Final = frozenset(
    {
        "openai.LengthFinishReasonError",
        "openai.ContentFilterFinishReasonError",
        "pydantic_ai.OutputTokenLimitExceeded",
        "pydantic_ai.ContentFilterError",
    }
)
# OpenAI's and Anthropic's codes for an empty account. They count whichever client has got them.
_NO_CREDIT_CODES: Final = frozenset(
    {
        *("insufficient_quota", "billing_hard_limit_reached", "credit_balance_exhausted"),
        *("organization_spend_limit_exceeded", "project_spend_limit_exceeded"),
        *("organization_usage_limit_exceeded", "enforced_spend_limit_reached"),
    }
)
# These count only from a model's client. Gemini and Bedrock send a bad key as a 400 or a 403.
_ACCOUNT_CODES: Final = frozenset(
    {
        *("invalid_api_key", "usage_limit_reached", "billing_error", "authentication_error"),
        *("API_KEY_INVALID", "UnrecognizedClientException", "InvalidSignatureException"),
        *("ExpiredTokenException", "AccessDeniedException", "ServiceQuotaExceededException"),
    }
)
_ACCOUNT_WORDS: Final = re.compile(
    r"credit balance is too low|reached your specified .{0,40}usage limits|enable billing", re.I
)
# AWS sends most of these with the status 400 or 503.
_THROTTLED_CODES: Final = frozenset(
    {
        *("Throttling", "ThrottlingException", "throttlingException", "ThrottledException"),
        *("RequestThrottled", "RequestThrottledException", "TooManyRequestsException"),
        *("ProvisionedThroughputExceededException", "RequestLimitExceeded", "SlowDown"),
        *("BandwidthLimitExceeded", "EC2ThrottledException"),
    }
)
# AWS sends these with the status 400 too, though the same request may succeed later.
_NOT_FINAL_CODES: Final = frozenset(
    {
        *("RequestTimeout", "RequestTimeoutException", "PriorRequestNotComplete"),
        *("TransactionInProgressException", "LimitExceededException", "ExpiredToken"),
        "ExpiredTokenException",
    }
)
_OVER_WHOLE_LIMIT: Final = re.compile(r"^Request too large for ")

# The request has not been sent.
_NO_CONNECTION: Final = frozenset(
    {
        *("builtins.ConnectionRefusedError", "socket.gaierror", "urllib3.ConnectTimeoutError"),
        *("httpx.ConnectError", "httpx.ConnectTimeout", "httpx.PoolTimeout"),
        *("aiohttp.ClientConnectorError", "aiohttp.ConnectionTimeoutError"),
    }
)
# The request has been sent.
_CUT_OFF: Final = frozenset(
    {
        *("builtins.ConnectionResetError", "urllib3.ReadTimeoutError"),
        *("httpx.ReadTimeout", "httpx.ReadError", "httpx.RemoteProtocolError"),
        *("aiohttp.SocketTimeoutError", "aiohttp.ServerDisconnectedError"),
    }
)
_NO_ANSWER: Final = _NO_CONNECTION | {
    *("builtins.ConnectionError", "builtins.TimeoutError"),
    *("httpx.TimeoutException", "httpx.NetworkError", "httpx.RemoteProtocolError"),
    *("requests.ConnectionError", "requests.Timeout", "requests.ChunkedEncodingError"),
    *("aiohttp.ClientConnectionError", "aiohttp.ClientPayloadError"),
    *("botocore.ConnectionError", "botocore.HTTPClientError"),
    *("openai.APIConnectionError", "anthropic.APIConnectionError", "google.APIConnectionError"),
    *("pydantic_ai.ModelConnectionError", "pydantic_ai.ModelRequestTimeout"),
}
_TIMED_OUT: Final = (408, 504)


def signals_of(error: BaseException) -> list[BaseException]:
    """What each exception in the error means. One that means nothing special stands for itself."""
    if not isinstance(error, BaseExceptionGroup):
        return [_signal_of(error) or error]
    signals = [_signal_of(member) or member for member in members_of(error)]
    return [most_hopeful(signals)] if _ALL_MODELS_FAILED in class_names(error) else signals


def most_hopeful(signals: list[BaseException]) -> BaseException:
    """Of the errors of several models, the one to act on. Any one model could serve the request."""

    def rank(signal: BaseException) -> tuple[int, float]:
        if isinstance(signal, RetryAfter):
            return 0, signal.seconds
        return (3 if isinstance(signal, StopRun) else 1 + isinstance(signal, PermanentError)), 0

    return min(signals, key=rank)


def _signal_of(error: BaseException) -> BaseException | None:
    names, response = class_names(error), response_in(error)
    if response is None:
        return None
    if names & _UNUSABLE_REPLIES:
        return Unusable()
    status, codes = response.status, response.codes
    if _refuses_account(response, names):
        return StopRun(
            f"the model's provider refuses the key or the account ({text_of(error)}). Fix that, "
            "and resume the run."
        )
    wait = getattr(error, "retry_after", None) if "pydantic_ai.ModelAPIError" in names else None
    wait = response.wait() if wait is None else wait
    if status == 429 or codes & _THROTTLED_CODES or "pydantic_ai.ModelRateLimitError" in names:
        if response.says(_OVER_WHOLE_LIMIT):
            return PermanentError()
        return Busy(wait, response, is_over_limit=True)
    is_wrong = status in _WRONG_REQUEST or (response.is_from_model and status in (403, 404))
    if "pydantic_ai.ModelRequestRejectedError" in names or (
        is_wrong and not codes & _NOT_FINAL_CODES
    ):
        return PermanentError()
    if wait is not None and (status is None or status >= 500):
        return Busy(wait, response, is_over_limit=False)
    return None


def _refuses_account(response: Response, names: set[str]) -> bool:
    """A 403 alone does not say so, as a guardrail sends that for one prompt."""
    if response.codes & _NO_CREDIT_CODES or "pydantic_ai.ModelQuotaExceededError" in names:
        return True
    if not response.is_from_model:
        return False
    is_over_daily_quota = any(
        name == "quotaId" and "PerDay" in text for name, text in response.texts
    )
    return (
        response.status in (401, 402)
        or (response.status is None and "pydantic_ai.ModelAuthenticationError" in names)
        or is_over_daily_quota
        or bool(response.codes & _ACCOUNT_CODES)
        or response.says(_ACCOUNT_WORDS)
    )


def is_passing(error: BaseException) -> bool:
    """Whether the service was out of reach or out of order: no connection, a timeout or a 5xx."""
    check = any if _ALL_MODELS_FAILED in class_names(error) else all
    return check(map(_is_passing, members_of(error)))


def _is_passing(error: BaseException) -> bool:
    response = response_in(error)
    if response is not None and response.status is not None:
        return response.status >= 500 or response.status in _TIMED_OUT
    return bool(class_names(error) & _NO_ANSWER)


def may_have_run(error: BaseException) -> bool:
    """Whether the service may have carried the request out, in spite of this passing failure."""
    return any(map(_may_have_run, members_of(error)))


def _may_have_run(error: BaseException) -> bool:
    response = response_in(error)
    if response is not None and response.status is not None:
        return response.status in _TIMED_OUT
    # A client wraps the error of the library below it. Python's own errors speak for themselves.
    causes = [error] if response is None else causes_of(error)
    names = {name for cause in causes for name in class_names(cause)}
    # A handler may have gone on to a second host, after a request to the first was cut off.
    is_unsent = names & _NO_CONNECTION and not names & _CUT_OFF
    return not is_unsent and type(error) is not ConnectionError
