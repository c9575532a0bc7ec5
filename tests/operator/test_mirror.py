import queue
import threading

import pytest

from draftline_operator.kube.api import Api, ApiError
from draftline_operator.kube.mirror import Mirror
from draftline_operator.objects import MODEL, name_of
from tests.support.programs import wait_until


class Interrupted(Api):
    """Its first watch waits for a word from the test, and then delivers nothing."""

    def __init__(self, *args):
        super().__init__(*args)
        self.ending, self.statuses, self._is_first = queue.Queue(), [], True

    def watch(self, kind, **query):
        is_first, self._is_first = self._is_first, False
        ending = self.ending.get() if is_first else None
        if ending == "fails":
            raise ApiError("Can't reach the API server.")
        try:
            if ending != "ends":
                yield from super().watch(kind, **query | ({"resourceVersion": 1} if ending == "is gone" else {}))
        except ApiError as error:
            self.statuses.append(error.status)
            raise


@pytest.mark.parametrize("ending", ["is gone", "ends", "fails"])
def test_a_broken_watch_misses_nothing(plane, ending):
    namespace = f"watch-{ending[-4:]}"
    plane.run("kubectl", "create", "namespace", namespace)
    api, stop = Interrupted(namespace, plane.kubeconfig), threading.Event()
    mirror = Mirror(api, "CostTable", lambda: None)

    def create(name):
        spec = {"model": "model", "role": "verifier", "tables": ""}
        body = {"apiVersion": "draftline.dev/v1alpha1", "kind": "CostTable", "spec": spec}
        return api.call("POST", "CostTable", "", body | {"metadata": {"name": name, "labels": {MODEL: "model"}}})

    def holds(names):
        return wait_until(lambda: set(map(name_of, mirror.all())) == names)

    names = {f"table-{index}" for index in range(60)}  # more than a page
    written = {name: create(name) for name in names}
    threading.Thread(target=mirror.follow, args=[stop], daemon=True).start()
    try:
        holds(names)
        api.call("DELETE", "CostTable", "table-0")
        create("missed")
        api.ending.put(ending)
        holds(names - {"table-0"} | {"missed"})
        create("later")
        holds(names - {"table-0"} | {"missed", "later"})
    finally:
        stop.set()
    assert api.statuses == [410] * (ending == "is gone")
    mirror.note(written["table-0"])
    assert mirror.get("table-0") is None  # a write's late answer brings nothing back
