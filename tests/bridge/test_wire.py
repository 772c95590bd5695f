import json
import sys
import threading
from unittest import mock

import pytest

from jax_keel.bridge import wire


def leave(monkeypatch, error, *, is_exiting):
    """What the other processes are told, and whether the queued launches were awaited."""
    state, await_launches, shut_down = mock.Mock(process_id=1), mock.Mock(), mock.Mock()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "last_value", error, raising=False)
        patch.setattr(threading.main_thread(), "is_alive", lambda: not is_exiting)
        wire.leave(await_launches, shut_down, state)
    shut_down.assert_called_once_with(state)
    return json.loads(state.client.key_value_set.call_args.args[1])[1], await_launches.called


def test_an_error_that_a_notebook_has_shown_does_not_end_the_queued_launches(monkeypatch):
    assert leave(monkeypatch, ValueError("shown earlier"), is_exiting=False) == ("It has ended.", True)


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (SyntaxError("bad", ("model.py", 3, 1, "x =")), "It raised SyntaxError: bad (model.py, line 3)"),
        (KeyboardInterrupt(), "It raised KeyboardInterrupt"),
    ],
)
def test_the_error_that_ends_a_process_is_named_to_the_others(monkeypatch, error, reason):
    assert leave(monkeypatch, error, is_exiting=True) == (reason, False)
