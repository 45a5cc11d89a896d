"""The backend's token, and torch's pickles on a network that is trusted."""

import datetime
import os

import pytest
from processes import Processes

import coterie


def start(rank, size, path, act, timeout=60):
    import torch.distributed as dist

    os.environ["_COTERIE_HOST"] = str(rank)
    limit = datetime.timedelta(seconds=timeout)
    store = dist.FileStore(path, -1)
    dist.init_process_group("coterie", store=store, rank=rank, world_size=size, timeout=limit)
    try:
        return act(dist, coterie.torch.group_of())
    finally:
        dist.destroy_process_group()


@pytest.fixture
def run(tmp_path):
    with Processes() as processes:

        def run(act, *environments):
            arguments = len(environments), str(tmp_path / "store"), act
            return [
                processes.start(start, rank, *arguments, env={"COTERIE_TOKEN": ""} | env)
                for rank, env in enumerate(environments)
            ]

        yield run


def token_of(dist, world):
    dist.barrier()
    return world._history.token


def test_no_secret_is_in_the_store_and_a_store_can_serve_again(run, tmp_path):
    tokens = []
    for _ in range(2):
        (token,) = {rank.value() for rank in run(token_of, {}, {}, {})}
        stored = (tmp_path / "store").read_bytes()
        assert b"coterie/public keys" in stored
        assert token.encode() not in stored and bytes.fromhex(token) not in stored
        tokens.append(token)
    assert tokens[0] != tokens[1]


def test_the_setting_is_the_token_if_there_is_one(run, tmp_path):
    right = {"COTERIE_TOKEN": "the right one"}
    _, wrong = run(token_of, right, {"COTERIE_TOKEN": "a wrong one"})
    assert "different tokens" in str(wrong.error(coterie.AuthError))
    stored = (tmp_path / "store").read_bytes()
    assert b"right one" not in stored and b"public keys" not in stored


def test_on_a_trusted_network_torchs_objects_travel_signed(run):
    def act(dist, world):
        import torch

        rank, found = world.rank, {}
        dist.broadcast(torch.zeros(3, dtype=torch.uint8), 0)
        assert list(world.stats()["calls"]) == ["broadcast"]
        dist.broadcast_object_list(objects := [{"from": rank}], src=1)
        found["broadcast"] = objects
        dist.all_gather_object(objects := [None] * 2, "x" * rank)
        found["all_gather"] = objects
        dist.gather_object(rank, objects := [None] * 2 if rank == 0 else None)
        found["gather"] = objects
        dist.scatter_object_list(objects := [None], ["a", "bb"] if rank == 0 else None)
        found["scatter"] = objects
        objects = [rank]
        dist.send_object_list(objects, 1) if rank == 0 else dist.recv_object_list(objects, 0)
        found["message"] = objects
        return found, {name: each["calls"] for name, each in world.stats()["calls"].items()}

    (second, received), (first, sent) = (
        rank.value() for rank in run(act, *[{"COTERIE_TRUST_NETWORK": "1"}] * 2)[::-1]
    )
    common = {"broadcast": [{"from": 1}], "all_gather": ["", "x"], "message": [0]}
    assert first == common | {"gather": [0, 1], "scatter": ["a"]}
    assert second == common | {"gather": None, "scatter": ["bb"]}
    names = ["broadcast", "all_gather", "gather", "scatter", "send", "recv"]
    assert set(sent | received) == {"broadcast", *(f"{name}_object" for name in names)}
    assert sent["broadcast"] == received["broadcast"] == 1
