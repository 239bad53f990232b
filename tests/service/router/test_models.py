import threading

import pytest
from starlette.responses import JSONResponse

from cluster.protocol.pod_info import RenderSettings
from tests.support.fake import ByteRenderer, eventually, settled

MODELS = [{"model": "org/one"}, {"model": "org/two"}]


async def add_model(fleet, name, *adapters):
    names = (name, *adapters)
    pod = await fleet.add_pod(name, model=f"org/{name}", group=name, names=names, render_settings=RenderSettings(name))

    async def answer(request):
        return JSONResponse({"data": [{"id": each} for each in names]})

    pod.answer = answer
    return pod


@pytest.mark.parametrize(("model", "pod"), [("two", "two"), ("adapter", "two"), ("one", "one"), (None, "one")])
async def test_a_request_goes_to_the_pods_of_its_model(fleet, model, pod):
    await add_model(fleet, "one"), await add_model(fleet, "two", "adapter")
    http = await fleet.add_router(model=None, models=MODELS)
    await settled(http)
    replies = [await http.post(path, json={"model": model, "prompt": "a"}) for path in ("/v1/completions", "/tokenize")]
    replies.append(await http.post("/v1/audio/transcriptions", data={"model": model}, files={"file": b"sound"}))
    assert [reply.headers["x-warmpod-pod"] for reply in replies] == [pod] * 3
    assert {each["id"] for each in (await http.get("/v1/models")).json()["data"]} == {"one", "two", "adapter"}


async def test_a_model_whose_pods_are_not_ready_is_unavailable_rather_than_unknown(fleet):
    await add_model(fleet, "one")
    http = await fleet.add_router(model=None, models=MODELS)
    assert (await http.post("/v1/completions", json={"model": "two", "prompt": "a"})).status_code == 503


async def test_a_log_is_read_in_parts_also_after_its_pod_is_gone(fleet, tmp_path):
    await fleet.add_pod("a")
    http = await fleet.add_router(log_dir=str(tmp_path))
    await settled(http)
    for name in ("a", "other"):
        (tmp_path / f"{name}.log").write_text("one\ntwo\n")
    await fleet.routers[0].redis.set(fleet.routers[0].names.node_of("gone"), "127.0.0.1")
    (tmp_path / "gone.log").write_text("its error")
    assert (await http.get("/warmpod/pods/a/log?offset=4")).text == "two\n"
    assert (await http.get("/warmpod/pods/gone/log")).text == "its error"
    assert (await http.get("/warmpod/pods/other/log")).status_code == 404
    assert (await http.get("/warmpod/pods/a/log?offset=-1")).status_code == 400


async def test_one_models_requests_are_routed_by_prefix_while_anothers_tokenizer_loads(fleet, monkeypatch):
    (await add_model(fleet, "one")).hold("a warm prefix")
    http = await fleet.add_router(model=None, models=MODELS)
    lease = fleet.routers[0].lease
    await eventually(lambda: "one" in lease.state().applied and lease.state().ready)
    loading, loaded, load = threading.Event(), threading.Event(), ByteRenderer._load

    async def load_blocking(renderer, *arguments):
        loading.set()
        loaded.wait(60)
        return await load(renderer, *arguments)

    monkeypatch.setattr(ByteRenderer, "_load", load_blocking)
    await add_model(fleet, "two")
    await eventually(loading.is_set)
    try:
        replies = [
            await http.post("/v1/completions", json={"model": name, "prompt": "a warm prefix!"})
            for name in ("one", "two")
        ]
    finally:
        loaded.set()
    assert [reply.headers["x-warmpod-reason"] for reply in replies] == ["prefix", "load"]
