"""A member that freezes while a group grows holds up the others no longer than need be."""


def test_it_is_left_out_once_the_meeting_has_failed(run):
    source = """
        from coterie._recovery import runner, join_listener, growth
        runner.SILENCE = join_listener.RENDEZVOUS_TIME = 1.0
        if os.environ["RANK"] == "1":
            growth.start_world = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
        world = coterie.init(timeout=600)
        if world.agree(True) and world.rank == 3:
            os._exit(1)
        try:
            world.shrink().grow(min_size=4)
        except coterie.PeerLostError as error:
            say(error.ranks)
        """
    status, said, _, log = run(source, 4, "--max-restarts", 1, "--min-ranks", 2, "--grace", 0)
    assert (status, said) == (0, [[[1]]] * 2), log
