"""Each kind of fault that the simulator exists to find, planted in a plan."""

import pytest
from simulator import SPECIFICATIONS, Lengths, PlanError, check

from coterie._plans import all_gather, all_reduce, barrier, broadcast, cost, pairwise, scan
from coterie._plans.steps import IN, OUT, Source, Verb, own
from coterie._plans.topology import Topology

FOUR = Topology.of("aaaa")
TINY = Lengths((8,))


def verdict(claim, algorithm=None, topology=FOUR, lengths=TINY, **options):
    """What the simulator says of `algorithm` in the place of `claim`."""
    specification = SPECIFICATIONS[claim]._replace(algorithm=algorithm or claim)
    with pytest.raises(PlanError) as caught:
        check(specification, topology, [lengths], **options)
    return str(caught.value)


def edited(algorithm, edit):
    """`algorithm`, with each step replaced by the list `edit(rank, step)`."""

    def broken(plan, *arguments):
        algorithm(plan, *arguments)
        plan._steps = [new for step in plan.steps for new in edit(plan.rank, step)]

    return broken


def without(algorithm, *verbs):
    return edited(algorithm, lambda rank, step: [] if step.verb in verbs else [step])


def reducing(order):
    def broken(plan):
        plan.send(IN.block(), plan.peers)
        plan.stage += 1
        plan.reduce(order(plan, plan.contributions(range(plan.size), IN.block())), OUT.block())

    return broken


def with_buffers(topology, **sizes):
    return cost.capacity(topology)._replace(**sizes)


def test_a_verdict_names_the_call_the_rank_the_step_and_both_values():
    own_first = reducing(lambda plan, sources: [sources.pop(plan.rank), *sources])
    assert verdict(all_reduce.everyone_reduces, own_first) == (
        "test_broken_plans.broken() on 4 ranks on one host, blocks of 8 bytes: "
        "rank 3, at a reduce of chunk 0 of OUT[0] in stage 1, gives OUT[0] a value "
        "that is reduced in "
        "the wrong order: IN[0] of final((3+0)+(1+2)) and not IN[0] of final((0+1)+(2+3))"
    )


class TestContributions:
    def test_one_is_missing(self):
        short = reducing(lambda plan, sources: sources[:-1])
        assert "lacks the contribution of rank 3" in verdict(all_reduce.everyone_reduces, short)

    def test_one_counts_twice(self):
        twice = reducing(lambda plan, sources: [*sources, own(IN.block())])
        assert "counts rank 3 twice" in verdict(all_reduce.everyone_reduces, twice)

    def test_a_flat_reduce_ignores_the_hosts(self):
        message = verdict(all_reduce.everyone_reduces, topology=Topology.of("abacac"))
        assert "wrong order" in message
        assert message.endswith("and not IN[0] of final((((0+2)+4)+1)+(3+5))")

    def test_a_reduce_from_the_left_is_no_all_reduce(self):
        def ring(plan):
            before = [Source(plan.rank - 1, partial=True)] if plan.rank else []
            if plan.rank < 3:
                plan.reduce_away([*before, own(IN.block())], IN.block(), [plan.rank + 1])
                plan.receive(Source(3), OUT.block())
            else:
                plan.reduce([*before, own(IN.block())], OUT.block(), forward=plan.peers)

        assert "wrong order: IN[0] of final(((0+1)+2)+3)" in verdict(
            all_reduce.everyone_reduces, ring
        )

    def test_a_partial_result_is_rounded(self):
        def finished(rank, step):
            sources = tuple(source._replace(partial=False) for source in step.sources)
            return [step._replace(partial=False, sources=sources)]

        broken = edited(all_reduce.tree, finished)
        message = verdict(all_reduce.tree, broken, Topology.of("aabb"))
        assert "is divided and rounded 3 times" in message

    def test_slices_are_mixed_up(self):
        def first_only(rank, step):
            if step.stage > 0:
                return [step]
            return [step._replace(block=IN.block(0), sources=(own(IN.block(0)),))]

        message = verdict(all_reduce.slices, edited(all_reduce.slices, first_only))
        assert "reduces one rank's IN[0] with another's IN[3]" in message

    def test_a_block_goes_to_the_wrong_rank(self):
        def backwards(plan, described):
            pairwise.exchange(plan, range(plan.size)[::-1], range(plan.size), described)

        assert "comes from the wrong block" in verdict(pairwise.all_to_all, backwards)

    def test_a_block_is_never_written(self):
        def no_own(rank, step):
            return [] if step.writes and step.sources[0].block else [step]

        message = verdict(all_gather.direct, edited(all_gather.direct, no_own))
        assert message.endswith("rank 0 never writes to OUT[0]")

    def test_a_block_is_written_twice(self):
        def again(rank, step):
            return [step] * (2 if step.writes and step.sources[0].block else 1)

        assert "writes to OUT[3] twice" in verdict(
            all_gather.direct, edited(all_gather.direct, again)
        )


class TestDeadlocks:
    def test_all_wait_before_they_signal(self):
        def after_you(plan):
            plan.wait(plan.peers[:1])
            plan.signal(plan.peers[-1:])

        assert verdict(barrier.barrier, after_you, Topology.of("aa")).splitlines()[1:] == [
            "  rank 0, at a wait in stage 0, waits for a message from rank 1",
            "  rank 1, at a wait in stage 0, waits for a message from rank 0",
        ]

    def test_a_message_is_never_sent(self):
        def mute(rank, step):
            return [] if rank == 2 and step.to else [step]

        message = verdict(barrier.barrier, edited(barrier.barrier, mute))
        assert message.endswith("waits for a message from rank 2\n  rank 2 has finished")

    @pytest.mark.parametrize(
        ("topology", "sizes", "lack"),
        [
            (FOUR, {"depth": 2**20}, "room in its ring"),
            (FOUR, {"ring": 2**40}, "slots to be released"),
            (Topology.of("abcd"), {"depth": 2**20}, "TCP backlog"),
        ],
    )
    def test_sending_everything_first_needs_endless_buffers(self, topology, sizes, lack):
        def eager(plan):
            plan.send(IN.block(), plan.peers)
            plan.stage += 10_000
            plan.reduce(plan.contributions(range(plan.size), IN.block()), OUT.block())

        depth, ring, _, (_, most, _), _ = cost.capacity(topology)
        long = Lengths.full(topology, 2 * max(depth, ring // most))
        endless = with_buffers(topology, depth=2**20, ring=2**40)
        specification = SPECIFICATIONS[all_reduce.everyone_reduces]._replace(algorithm=eager)
        check(specification, topology, [long], capacity=endless)
        finite = with_buffers(topology, **sizes)
        message = verdict(all_reduce.everyone_reduces, eager, topology, long, capacity=finite)
        assert "deadlock" in message
        assert lack in message

    def test_saturation_finds_a_ring_that_suffices_only_for_short_blocks(self):
        most = cost.capacity(FOUR).chunking.most
        small = with_buffers(FOUR, ring=5 * most)
        check(SPECIFICATIONS[all_reduce.slices], FOUR, [Lengths.full(FOUR, 1)], capacity=small)
        assert "room in its ring" in verdict(all_reduce.slices, saturate=True, capacity=small)

    def test_a_multicast_is_stored_once_in_a_ring_but_for_each_receiver_over_tcp(self):
        tcp = Topology.of("a" * 8, shared=False)
        _, _, stride, chunking, _ = cost.capacity(tcp)
        small = with_buffers(tcp, ring=(stride + 2) * chunking.most)
        long = Lengths.full(tcp, 20)
        specification = SPECIFICATIONS[all_reduce.everyone_reduces]
        check(specification, Topology.of("a" * 8), [long], capacity=small)
        assert "TCP backlog" in verdict(
            all_reduce.everyone_reduces, None, tcp, long, capacity=small
        )

    def test_an_unread_signal_holds_up_the_ring_behind_it(self):
        def late_goodbye(plan):
            if plan.rank == 0:
                plan.signal([0])
            all_reduce.everyone_reduces(plan)
            plan.stage += 10_000
            if plan.rank == 0:
                plan.wait([0])

        _, ring, _, (_, most, _), _ = cost.capacity(FOUR)
        long = Lengths.full(FOUR, 2 * ring // most)
        message = verdict(all_reduce.everyone_reduces, late_goodbye, lengths=long)
        assert message.endswith(f"waits for room in its ring of {ring} bytes, held by rank 0")

    def test_a_lent_input_is_never_given_back(self):
        def keeping(rank, step):
            return [step._replace(sources=tuple(s._replace(keep=True) for s in step.sources))]

        broken = edited(all_gather.direct, keeping)
        message = verdict(all_gather.direct, broken, lengths=Lengths((4096,)), shared=[2])
        assert "rank 2, after its last step, waits for what it lent to be released" in message


class TestMessages:
    def test_one_is_left_over(self):
        def chatty(plan):
            barrier.barrier(plan)
            plan.signal([1] if plan.rank == 3 else [])

        assert verdict(barrier.barrier, chatty).endswith(
            "rank 3 leaves a signal for rank 1, unreceived"
        )

    def test_a_signal_comes_in_place_of_data(self):
        def early(plan):
            plan.signal(plan.peers)
            all_reduce.everyone_reduces(plan)

        assert (
            "needs data for a block of 8 bytes from rank 0, but the next message is a signal"
            in (verdict(all_reduce.everyone_reduces, early))
        )

    def test_data_comes_in_place_of_a_signal(self):
        def unfiltered(plan):
            plan.send(IN.block(), plan.peers)
            barrier.barrier(plan)

        assert "needs a signal from rank 0, but the next message is data" in verdict(
            all_reduce.everyone_reduces, unfiltered
        )

    def test_a_partial_result_is_taken_for_an_input(self):
        def plain(rank, step):
            return [step._replace(sources=tuple(s._replace(partial=False) for s in step.sources))]

        message = verdict(scan.chain, edited(scan.chain, plain))
        assert "needs data for a block of 8 bytes from rank 0" in message
        assert "but the next message is a partial result" in message

    def test_chunks_get_out_of_step_only_in_long_blocks(self):
        """Two blocks that were sent in different stages are received in one."""

        def hasty(rank, step):
            return [step._replace(stage=min(step.stage, 1) if not step.to else step.stage)]

        broken = edited(all_reduce.slices, hasty)
        check(SPECIFICATIONS[all_reduce.slices]._replace(algorithm=broken), FOUR, [TINY])
        message = verdict(all_reduce.slices, broken, saturate=True)
        assert "gets chunk 1 from rank" in message


class TestSlotsAndInputs:
    def test_a_message_that_is_read_again_was_not_kept(self):
        def forgetful(rank, step):
            return [step._replace(sources=tuple(s._replace(keep=False) for s in step.sources))]

        long = Lengths.full(FOUR, 4)
        message = verdict(scan.chain, edited(scan.chain, forgetful), lengths=long)
        assert "gets chunk 1 from rank 0 instead, as it has freed the slot too early" in message

    def test_one_step_releases_a_slot_twice(self):
        twice = reducing(lambda plan, sources: [*sources, Source(plan.peers[0])])
        assert "frees the next one's slot early" in verdict(all_reduce.everyone_reduces, twice)

    def test_one_step_fills_two_slots_with_room_for_one(self):
        doubled = edited(barrier.barrier, lambda rank, step: [step._replace(to=step.to * 2)])
        assert "into a slot that may be in use" in verdict(barrier.barrier, doubled)

    def test_an_input_is_read_after_its_result_is_written(self):
        def result_first(plan, exclusive):
            scan.chain(plan, exclusive)
            reduces = [step for step in plan.steps if step.verb is Verb.REDUCE]
            if len(reduces) == 2:
                passed, kept = reduces
                others = [step for step in plan.steps if step not in reduces]
                swapped = [
                    kept._replace(sources=passed.sources),
                    passed._replace(sources=kept.sources),
                ]
                plan._steps = others + swapped

        message = verdict(scan.chain, result_first)
        assert "reads IN[0], which a call in place has overwritten by now" in message

    def test_the_input_is_written_to(self):
        def careless(rank, step):
            return [step._replace(block=IN.block())]

        broken = edited(all_reduce.everyone_reduces, careless)
        assert "which is the caller's input" in verdict(all_reduce.everyone_reduces, broken)

    def test_the_output_is_sent_before_it_is_written(self):
        def premature(plan):
            plan.send(OUT.block(), plan.peers)

        assert "reads OUT[0] before anything is written there" in verdict(
            all_reduce.everyone_reduces, premature
        )

    def test_a_block_does_not_exist(self):
        assert "names a block or rank that isn't there" in verdict(
            all_reduce.everyone_reduces, all_reduce.slices
        )


class TestLengths:
    def test_one_is_used_before_it_is_learned(self):
        broken = without(all_gather.direct, Verb.LEARN, Verb.PLACE)
        assert "uses the length of OUT[0] before it has learned it" in verdict(
            all_gather.direct, broken
        )

    def test_the_output_is_placed_too_early(self):
        assert "places OUT before it has learned the length of OUT[0]" in verdict(
            all_gather.direct, without(all_gather.direct, Verb.LEARN)
        )

    def test_the_output_is_never_placed(self):
        assert "before it has placed DESCRIPTORS_OUT" in verdict(
            broadcast.tree, without(broadcast.tree, Verb.PLACE)
        )

    def test_all_are_taken_to_be_equal(self):
        def assuming(rank, step):
            return [step._replace(sources=(own(IN.block()),)) if step.verb is Verb.LEARN else step]

        message = verdict(
            all_gather.direct, edited(all_gather.direct, assuming), lengths=Lengths((0, 8, 200))
        )
        assert "learns that OUT[" in message
        assert "but it should have" in message


class TestSignatures:
    def test_a_broadcast_without_its_barrier(self):
        message = verdict(broadcast.tree, without(broadcast.tree, Verb.SIGNAL, Verb.WAIT))
        assert message.endswith(
            "rank 0 finishes before it has heard from rank 3, even at second hand"
        )

    def test_hearsay_counts_only_if_it_was_heard_before_it_was_passed_on(self):
        def star(plan, answers_first):
            if plan.rank > 0:
                plan.signal([0])
                plan.wait([0])
                return
            for action in (plan.signal, plan.wait) if answers_first else (plan.wait, plan.signal):
                action(plan.peers)

        right = SPECIFICATIONS[barrier.barrier]._replace(algorithm=lambda plan: star(plan, False))
        check(right, FOUR, [TINY])
        message = verdict(barrier.barrier, lambda plan: star(plan, True))
        assert "rank 1 finishes before it has heard from rank 3" in message

    def test_a_bare_exchange_needs_its_exemption(self):
        strict = SPECIFICATIONS[pairwise.exchange]._replace(checks_signatures=True)
        with pytest.raises(PlanError, match="finishes before it has heard from"):
            check(strict, FOUR, [TINY])


class TestOffers:
    def shared_verdict(self, algorithm, shared):
        specification = SPECIFICATIONS[all_reduce.slices]._replace(shared_algorithm=algorithm)
        with pytest.raises(PlanError) as caught:
            check(specification, FOUR, [TINY], shared=shared)
        return str(caught.value)

    def test_two_ranks_reduce_the_same_slice(self):
        def overlapping(plan):
            plan.offer(plan.peers)
            plan.meet(range(plan.size), OUT.block(plan.rank // 2))

        assert "which a call in place has overwritten" in self.shared_verdict(overlapping, range(4))

    def test_a_rank_meets_before_it_offers(self):
        def coy(plan):
            plan.meet(range(plan.size), OUT.block(plan.rank))
            plan.offer(plan.peers)

        assert "deadlock" in self.shared_verdict(coy, range(4))

    def test_a_message_outlives_the_start_over(self):
        def noisy(plan):
            plan.signal([plan.rank])
            all_reduce.shared_slices(plan)
            plan.wait([plan.rank])

        check(
            SPECIFICATIONS[all_reduce.slices]._replace(shared_algorithm=noisy),
            FOUR,
            [TINY],
            shared=range(4),
        )
        message = self.shared_verdict(noisy, [1, 2])
        assert "with shared arrays on ranks [1, 2]: rank 1 leaves a signal for rank 1" in message

    def test_an_ordinary_plan_makes_an_offer(self):
        assert "offers arrays that aren't shared" in verdict(
            all_reduce.slices, all_reduce.shared_slices
        )
