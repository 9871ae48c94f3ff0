import secrets

import pytest

from hixl.weights import Publisher


@pytest.fixture
def name():
    """Names are the host's, and other tests run beside this one."""
    return f"test/{secrets.token_hex(6)}"


@pytest.fixture
def publisher(name):
    with Publisher(name) as started:
        yield started
