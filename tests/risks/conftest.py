from tests.support.app import app  # noqa: F401
