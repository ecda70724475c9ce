import os

import pytest

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")


@pytest.fixture(params=["Classic", "Messages"])
def face(request):
    """Each of Flower's two interfaces."""
    import federation

    return getattr(federation, request.param)
