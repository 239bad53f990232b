"""The stores through which the ranks of a pod on one node find each other."""

import multiprocessing
import socket
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import psutil
import pytest
from torch.distributed import TCPStore
from vllm.distributed import utils

from cluster.engine import rendezvous

HOST = "127.0.0.1"


@pytest.fixture
def new_listeners(tmp_path, monkeypatch):
    def listeners():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}

    monkeypatch.setitem(multiprocessing.current_process()._config, "warmpod_stores", None)  # undone afterwards
    for module in rendezvous.STORE_USERS:
        monkeypatch.setattr(import_module(module), "TCPStore", TCPStore)
    rendezvous.keep_rendezvous_private(str(tmp_path))
    before = listeners()
    return lambda: listeners() - before


def test_ranks_meet_by_a_stores_number_and_open_no_port(new_listeners):
    first, second = (utils.create_tcp_store(HOST, 0, is_master=True, wait_for_workers=False) for _ in range(2))
    first.set("key", "first")
    second.set("key", "second")
    assert utils.create_tcp_store(HOST, first.port, is_master=False).get("key") == b"first"
    assert not new_listeners()


def test_a_rank_that_has_bound_a_port_meets_one_that_was_given_its_address(new_listeners):
    listening = socket.create_server((HOST, 0))
    port = listening.getsockname()[1]
    first = utils.create_tcp_store(HOST, port, listen_socket=listening, world_size=2, is_master=True)
    second, _, _ = next(utils.rendezvous(f"tcp://{HOST}:{port}", 1, 2))
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(second.get, "key")
        first.set("key", "value")
    assert waiting.result() == b"value" and not new_listeners()


@pytest.mark.long
def test_a_spawned_process_finds_the_store_before_it_has_loaded_any_plugin(new_listeners):
    store = utils.create_tcp_store(HOST, 0, is_master=True, wait_for_workers=False)
    program = f"from vllm.distributed.utils import TCPStore; TCPStore({HOST!r}, {store.port}).add('n', 7)"
    core = multiprocessing.get_context("spawn").Process(target=exec, args=[program], daemon=True)
    core.start()
    core.join(100)
    core.kill()
    assert store.add("n", 0) == 7


def test_a_kernel_library_that_needs_a_tcp_store_gets_one_on_loopback_alone(new_listeners, monkeypatch):
    monkeypatch.setattr("vllm.utils.network_utils.aiter_requires_tcp_store", lambda: True, raising=False)
    store = utils.create_tcp_store(HOST, 0, is_master=True, wait_for_workers=False)
    store.set("key", "value")
    assert isinstance(store, TCPStore) and new_listeners() == {(HOST, store.port)}
    assert utils.create_tcp_store(HOST, store.port, is_master=False).get("key") == b"value"
