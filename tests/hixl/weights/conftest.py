import secrets

import pytest

from hixl.weights import Publisher


@pytest.fixture
def name():
    """A unique name, because all the tests that run on this host share one namespace."""
    return f"test/{secrets.token_hex(6)}"


@pytest.fixture
def publisher(name):
    with Publisher(name) as started:
        yield started
