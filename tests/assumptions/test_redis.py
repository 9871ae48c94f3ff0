import pytest

import hixl
from kvpool.pool.redis_directory import RedisDirectory
from tests.support import reserved_port


def test_an_unknown_option_in_the_url_is_refused_at_once_and_not_in_a_thread():
    with reserved_port() as nobody, pytest.raises(hixl.UsageError, match="colour"):
        RedisDirectory(f"redis://127.0.0.1:{nobody.getsockname()[1]}?colour=red")
