from contextlib import ExitStack

import pytest

from tests.support.paging import paging_hub


@pytest.fixture
def hub_with(tmp_path):
    """Makes a clocked hub whose table [autopilot] has these lines."""
    with ExitStack() as cleanup:

        def make(*lines, mode="act", wait=20, receivers=""):
            table = "\n".join(["[autopilot]", f'mode = "{mode}"', f"wait_seconds = {wait}", *lines])
            return cleanup.enter_context(paging_hub(tmp_path, receivers, table))

        yield make
