"""Decides whether a provider refused a request for want of money, and whether it probably billed a failed one."""

import re
import zlib

from stormwatch.core import sums
from stormwatch.core.attempts import Outcome

PAYMENT_REQUIRED = 402
BILLING_STATUSES = frozenset({400, PAYMENT_REQUIRED, 403, 429})
"""A reply with any other status is not searched for a billing code, unless it is a stream that reports an error."""

_MAX_SEARCHED = 32 << 10
# A code counts only as the value of a field, in JSON or as Python prints it. A message may mention billing in an
# ordinary throttle, or quote the user.
_CODE_FIELD = r"""(?<!\\)["'](code|error_code|type)["']\s*:\s*["'](\w{1,60})["']"""
# Anthropic reports these as a 400 with the code of any bad request, so only the start of its message tells them apart.
_MESSAGE_FIELD = (
    r"""(?<!\\)["']message["']\s*:\s*["']"""
    r"(?:Your credit balance is too low|You have reached your specified (?:workspace )?API usage limits)"
)
_NEVER_SENT = r"(?i)connect.?time.?out|connection.?time.?out|pool.?time.?out"


def billing_sums(status: int, error: str, *, calls_model: bool) -> tuple[str, ...]:
    """The sums that a reply adds to if it says that a balance or a spending limit is used up.

    `error` is the reply's body, an SDK's message that quotes it, or a bare code. A 402 needs no code, but only from a
    model's provider, because a payments API answers 402 when it declines one customer's card.
    """
    error = error[:_MAX_SEARCHED]
    fields = [("code", error), *re.findall(_CODE_FIELD, error)]
    codes = [code for field, code in sorted(fields, key=lambda pair: pair[0] == "type") if code in sums.BILLING]
    if re.search(_MESSAGE_FIELD, error):
        codes.append(sums.BILLING_MESSAGE)
    if not calls_model:  # An API may repeat its status as a code.
        codes = [code for code in codes if code != str(PAYMENT_REQUIRED)]
    elif status == PAYMENT_REQUIRED:
        codes.append(str(status))
    return (sums.BILLING_ERRORS, sums.BILLING[codes[0]]) if codes else ()


def error_text(body: bytes, content_encoding: str) -> str:
    """A failure's body as text. It is empty if it is compressed in a way that the standard library cannot undo."""
    if content_encoding not in ("", "identity"):
        try:
            body = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, _MAX_SEARCHED)
        except zlib.error:
            return ""
    return body.decode("latin-1")


def stage_sums(outcome: Outcome, error_name: str = "", *, reply_began: bool = False) -> tuple[str, ...]:
    """The sums that say how far a failed attempt got, where its outcome alone would mislead `probably_billed`."""
    if outcome is Outcome.TIMEOUT:
        return (sums.CONNECT_TIMEOUTS,) if not reply_began and re.search(_NEVER_SENT, error_name) else ()
    return (sums.BROKEN_REPLIES,) if reply_began and outcome.failed else ()


def probably_billed(counted: dict[str, float]) -> float:
    """How many failed attempts the provider had begun to work on. A request that it refused, as with 429, is free."""
    timeouts = counted.get(sums.TIMEOUTS, 0) - counted.get(sums.CONNECT_TIMEOUTS, 0)
    return max(timeouts, 0) + counted.get(sums.BROKEN_REPLIES, 0)
