"""The reasons for which a sign-in through the identity provider fails. Each message is written for the person."""

from stormwatch.hub.errors import RequestError


class SignInError(RequestError):
    """The provider's answer, or the browser's, cannot be trusted."""


class NoAccessError(SignInError):
    """The person is known, but no rule applies to them."""

    status = 403


class ProviderError(SignInError):
    """The provider is down, slow or set up wrongly."""

    status = 502
