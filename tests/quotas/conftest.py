from tests.proxy.conftest import proxy, start_proxy  # noqa: F401
from tests.support.app import app  # noqa: F401
