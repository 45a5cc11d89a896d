"""The backend's token, and torch's pickles on a network that is trusted."""

import datetime
import os
import pickle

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
        for dtype, signed in ((torch.float32, 0), (torch.uint8, 32), (torch.int64, 32)):
            before = world.stats()["calls"].get("broadcast", {"bytes": 0})["bytes"]
            dist.broadcast(x := torch.full((3,), 1 - rank, dtype=dtype), 0)
            sent = world.stats()["calls"]["broadcast"]["bytes"] - before
            assert x.tolist() == [1] * 3 and (rank or sent == x.nbytes + signed)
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
        return found

    first, second = (rank.value() for rank in run(act, *[{"COTERIE_TRUST_NETWORK": "1"}] * 2))
    common = {"broadcast": [{"from": 1}], "all_gather": ["", "x"], "message": [0]}
    assert first == common | {"gather": [0, 1], "scatter": ["a"]}
    assert second == common | {"gather": None, "scatter": ["bb"]}


def test_a_pickle_without_its_signature_is_not_unpickled(run, tmp_path):
    witness = tmp_path / "unpickled"

    class Bomb:
        def __reduce__(self):
            return os.mkdir, (str(witness),)

    def act(dist, world):
        import torch

        if world.rank == 0:  # As one who alters the bytes on the way, and lacks the key.
            forged = pickle.dumps(Bomb())
            dist.broadcast(torch.tensor([len(forged)]), 0)
            world.broadcast(torch.tensor(list(forged + bytes(32)), dtype=torch.uint8))
        else:
            dist.broadcast_object_list([None])

    _, victim = run(act, *[{"COTERIE_TRUST_NETWORK": "1"}] * 2)
    assert "altered on the way" in str(victim.error(coterie.AuthError))
    assert not witness.exists()
