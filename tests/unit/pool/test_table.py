"""The table of host memory, and the port where peers ask about it."""

from contextlib import closing

from hypothesis import given
from hypothesis import strategies as st

from cluster.pool import peers
from cluster.pool.store.names import entry_name
from cluster.pool.table import TierTable

NODE, KEY, SPACE = "127.0.0.1", peers.peer_key("secret"), "0" * 32


def put(host, name, slots=1):
    for given_slots in host.allocate([slots]):
        host.add(name, given_slots)


@given(st.lists(st.tuples(st.sampled_from(["put", "use", "spare", "pin", "unpin", "find"]), st.integers(0, 9))))
def test_no_slot_is_given_twice_and_every_reuse_is_noticed(steps):
    host, pinned, found = TierTable(8), [], []
    owner = {}  # of each slot: the entry whose bytes are there
    for action, number in steps:
        name = str(number)
        if action == "put" and name not in host.entries:
            put(host, name, 1 + number % 3)
            owner |= dict.fromkeys(host.entries[name].slots if name in host.entries else (), name)
        elif action == "pin" and host.pin(name):
            pinned.append(name)
        elif action == "unpin" and name in pinned:
            pinned.remove(name)
            host.unpin(name)
        elif action == "find":
            found += [(host.clock, *item) for item in host.find([name]).items()]
        elif action in ("use", "spare"):
            getattr(host, action)([name])
        held = [slot for entry in host.entries.values() for slot in entry.slots]
        assert len(set(held)) == len(held) == host.used_slots
        assert set(pinned) <= host.entries.keys() == set(host.by_worth(with_spare=True))
        for clock, found_name, slots in found:
            assert not host.unchanged(slots, clock) or {owner[slot] for slot in slots} == {found_name}


def test_use_makes_a_spare_entry_a_normal_one_again():
    host = TierTable(3)
    for name in "abc":
        put(host, name)
    host.spare("bc")
    host.use("b")
    put(host, "d")
    put(host, "e")
    assert host.drops == ["c", "a"]


def test_of_two_pods_that_call_each_others_copy_spare_the_later_user_keeps_its_own():
    earlier, later = TierTable(1), TierTable(1)
    for host in (earlier, later):
        put(host, "a")
    earlier_ns, later_ns = earlier.use("a"), later.use("a")
    earlier.spare("a", later_ns)
    later.spare("a", earlier_ns)
    assert [host.by_worth(with_spare=False) for host in (earlier, later)] == [[], ["a"]]


def test_a_new_pod_at_the_same_address_vouches_for_nothing_that_the_old_one_named():
    clock = TierTable(1).clock
    assert not TierTable(1).unchanged([0], clock)


def test_only_a_pod_of_the_cluster_is_told_where_entries_are(tmp_path):
    host, entry = TierTable(1), entry_name(SPACE, 0, b"hash")
    put(host, entry)
    server = peers.PeerServer(NODE, KEY, SPACE, 1, host, str(tmp_path), ["", "another-node:1"])

    def find(key):
        return peers.in_background(peers.PeerClient(key).find([server.address], [b"hash"])).result()

    with closing(server):
        assert find(peers.peer_key("another")) == []
        [found] = find(KEY)
    assert (found.slots, found.source.endpoints) == ({entry: (0,)}, [server.address, "another-node:1"])
