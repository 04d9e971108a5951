"""The reasons for which the hub refuses a request. Each message is written for the user."""


class RequestError(Exception):
    """A request that the hub refuses. `status` is the HTTP status of the reply."""

    status = 400


class BadRequestError(RequestError):
    """The request holds a value that is missing or not allowed."""


class ForbiddenError(RequestError):
    """The request reaches beyond the services that its sender is limited to."""

    status = 403


class NotFoundError(RequestError):
    """The request names something that does not exist."""

    status = 404


class ConflictError(RequestError):
    """The request is well formed, but the hub's present state does not allow it."""

    status = 409
