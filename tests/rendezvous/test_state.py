"""The server's state, driven by commands with no I/O."""

import random

import msgpack
import pytest

from ringcomm import ProtocolError
from ringcomm.engine import Fault
from ringcomm.rendezvous import commands
from ringcomm.rendezvous.member import TRANSITIONS, Member, MemberState
from ringcomm.rendezvous.roster import decode
from ringcomm.rendezvous.state import ServerState
from tests.transport.test_fuzz import distort


def plausible_request(rng, member, job):
    info, name = {"pid": 1, "hosts_server": rng.random() < 0.2}, rng.choice("ab")
    if member.state is MemberState.CONNECTED:
        late = rng.choice([False, False, False, True, "auto"])
        place = {"size": 2, "rank": rng.choice([None, None, 0, 1]), "late": late}
        return {"do": "join", "name": name, "info": info, **place}
    if member.pending:
        verb = rng.choice(["heartbeat"] * 10 + ["status", "expire", "leave", "abandon"])
        return {"do": verb, "wrote_to": []}
    now, context = {"generation": job.generation}, rng.choice([0, 0, 1])
    verb = rng.choice(["get", "set", "add", "compare_set", "delete"])
    requests = [
        {
            "do": "regroup",
            "info": info,
            "min_size": rng.choice([1, 1, 3]),
            "exclude": rng.choice([[], [], [], [0], [1]]),
            **now,
        },
        {"do": rng.choice(["probe", "pong"]), "rank": 0, **now},
        {"do": "vote", "context": context, "call": 1, "ranks": list(range(job.size)), **now},
        {"do": "fail", "context": rng.choice([None, 1]), "fault": ["lost", [0], "died"], **now},
        {"do": "survey", "context": context, "call": 1, **now},
        {"do": "report", "number": rng.randint(1, 3), "report": {}},
        {"do": "store", "verb": verb, "key": name, "value": rng.choice([1, b"v"]), "expected": 1},
        {"do": "cancel", "request": 1},
        {"do": rng.choice(["status"] * 5 + ["leave", "abandon", "expire"]), "wrote_to": [0]},
    ]
    return rng.choice(requests)


def fuzz(seed):
    """The commands that a state accepted, its replies, and how many messages it refused."""
    rng, state, accepted, replies, refused = random.Random(seed), ServerState(), [], [], 0

    def apply(command):
        replies.extend(state.apply(command))
        accepted.append(command)

    for id in range(8000):
        if len(state.members) < 6:
            apply(commands.Connect(id, rng.randbytes(32)))
        member = rng.choice(list(state.members.values()))
        request = {"id": id} | plausible_request(rng, member, state._job_of.get(member))
        if rng.random() < 0.1 and not isinstance(request := distort(rng, request), dict):
            continue
        try:
            apply(commands.parse(member.id, request, state.verbs))
        except ProtocolError:
            refused += 1
            apply(commands.Disconnect(member.id))
        if rng.random() < 0.05:
            apply(commands.Tick(rng.choice([0.1, 0.5, 3])))
    for id in list(state.members):
        apply(commands.Disconnect(id))
    assert not any([state.jobs, state.members, state._job_of])
    return accepted, replies, refused


@pytest.mark.parametrize("seed", range(4))
def test_fuzzed_requests(seed):
    """Besides not breaking, it gives each generation one roster, and forgets all who leave."""
    _, replies, refused = fuzz(seed)
    generations = {}
    for message in (msgpack.unpackb(msgpack.packb(each)) for _, each in replies if each):
        if message.get("notice") == "failed":
            fault = Fault.decode(message["fault"])
            assert message["context"] is not None or len(fault.ranks) == 1
        if isinstance(roster := message.get("value"), dict) and "nonce" in roster:
            generations.setdefault(roster["nonce"], []).append(roster)
    for rosters in generations.values():
        (encoded,) = {each["roster"] for each in rosters}
        previous, infos = decode(encoded)
        assert sorted(each["rank"] for each in rosters) == list(range(len(infos)))
        survivors = [rank for rank in previous if rank is not None]
        assert previous[: len(survivors)] == sorted(survivors)
    assert refused > 50
    assert any(rosters[0]["generation"] > 1 for rosters in generations.values())


def test_the_same_commands_give_the_same_replies():
    accepted, replies, _ = fuzz(0)
    state = ServerState()
    assert [reply for command in accepted for reply in state.apply(command)] == replies


@pytest.mark.parametrize("state", [MemberState.LEFT, MemberState.LOST, MemberState.CONNECTED])
def test_a_move_that_is_not_in_the_table_is_refused(state):
    assert set(TRANSITIONS) == set(MemberState)
    member = Member(0, b"", state)
    with pytest.raises(ProtocolError, match=f"{state.name} cannot become ACTIVE"):
        member.change(MemberState.ACTIVE)
    assert member.state is state
