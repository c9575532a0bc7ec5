import logging

import pytest


@pytest.fixture(autouse=True)
def _no_logged_errors(caplog):
    """Whatever a client does, it is no error of the server's."""
    yield
    records = [each for each in caplog.get_records("call") if not each.name.startswith("opentelemetry")]
    assert [each.getMessage() for each in records if each.levelno >= logging.ERROR] == []
