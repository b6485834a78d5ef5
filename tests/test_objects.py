import inspect
import io
import pickle
import threading

import pytest
import torch
import torch.distributed as dist
from jobs import HINTS, error_of, has, job, quiet, refused, repaired, said, since, values

c10d = dist.distributed_c10d
CALLS = ["broadcast_object_list", "all_gather_object", "gather_object", "scatter_object_list"]
CALLS += ["recv_object_list"] if hasattr(dist, "recv_object_list") else []
LIST_CALLS = [name for name in CALLS if name in ("broadcast_object_list", "recv_object_list")]


def carry(name, rank, payload, slots=None, **options):
    """Moves the payload from rank 0 to rank 1, and returns it there."""
    slots = ["old", "old"] if slots is None else slots
    if name == "all_gather_object":
        dist.all_gather_object(slots, None if rank else payload, **options)
    elif name == "gather_object":
        dist.gather_object(None if rank else payload, slots if rank else None, 1, **options)
    elif name == "scatter_object_list":
        dist.scatter_object_list(slots, [None, None] if rank else ["first", payload], 0, **options)
    else:
        move_list(name, rank, slots if rank else ["first", payload], **options)
        return slots[1]
    return slots[0]


def move_list(name, rank, objects, **options):
    if name == "broadcast_object_list":
        dist.broadcast_object_list(objects, 0, **options)
    else:
        (dist.recv_object_list if rank else dist.send_object_list)(objects, 1 - rank, **options)
    return objects


class OnlyTheSenderCanLoad:
    def __reduce__(self):
        return __import__, ("module_only_the_sender_has",)


@since(2, 4)
@pytest.mark.parametrize("name", LIST_CALLS)
@pytest.mark.parametrize(("sent", "slots"), [(2, 3), (2, 1), (0, 2), (2, 0)])
def test_lists_of_different_lengths(name, sent, slots):
    def body(rank):
        for _ in range(5):
            move_list(name, rank, [1, 2])
        move_list(name, rank, [None] * (slots if rank else sent))

    refused(body, name, f"rank 0 sends {sent} objects, rank 1 has {slots} slot")


@pytest.mark.parametrize("name", LIST_CALLS)
def test_too_many_slots_for_an_unpatched_sender(name):
    refused(
        lambda rank: move_list(name, rank, [None] * (2 + rank)),
        name,
        "sends 2 objects, rank 1 has 3",
        bare=(0,),
    )


@pytest.mark.parametrize("name", LIST_CALLS)
def test_an_unpatched_sender_whose_list_shrinks_on_a_repeat(name):
    def body(rank):
        for length in [3] * 20 + [2 + rank]:
            move_list(name, rank, [None] * length)

    refused(body, name, "sends 2 objects, rank 1 has 3", bare=(0,))


@pytest.mark.parametrize("name", LIST_CALLS)
@pytest.mark.parametrize("bare", [(), (1,)])
def test_an_empty_list_is_a_no_op(name, bare):
    assert quiet(lambda rank: move_list(name, rank, []) + move_list(name, rank, [rank]), bare=bare) == [
        [0],
        [0],
    ]


def test_lists_that_do_not_fit_the_group():
    def body(rank):
        assert isinstance(error_of(dist.all_gather_object, [None], 1), IndexError)
        assert has(error_of(dist.gather_object, 1, [None], rank), "`object_gather_list` has length 1", "2 ranks")
        assert has(error_of(dist.scatter_object_list, [None], [1, 2, 3], rank), "input_list` has length 3")

    quiet(body)


def test_an_output_list_that_is_too_long_works_with_a_warning_and_strict_refuses_it():
    def body(rank):
        return carry("all_gather_object", rank, "x", [None] * 3)

    outcomes = job(body, env=HINTS)
    assert values(outcomes) == quiet(body) == ["x", "x"]
    assert has(said(outcomes)[0], "length 3", "2 ranks")
    refused(body, "length 3", mode="strict")


@pytest.mark.parametrize("name", CALLS)
def test_a_pickling_failure_reaches_the_peer_and_the_group_stays_in_step(name):
    def body(rank):
        slots = ["old", "old"]
        error = error_of(carry, name, rank, threading.Lock(), slots)
        assert has(error, "rank 0", "could not pickle", "_thread.lock", name if rank else "_object")
        assert rank or isinstance(error, TypeError)
        assert slots == ["old", "old"]
        return carry(name, rank, "next")

    assert quiet(body)[1] == "next"


def test_an_unpatched_peer_fails_to_load_the_marker():
    def body(rank):
        with pytest.raises(pickle.UnpicklingError if rank else TypeError):
            carry("all_gather_object", rank, threading.Lock())
        return carry("all_gather_object", rank, "next")

    assert quiet(body, bare=(1,)) == ["next", "next"]


@pytest.mark.parametrize("name", CALLS)
def test_an_unpickling_failure_names_the_sender_and_leaves_the_list(name):
    def body(rank):
        slots = ["old", "old"]
        try:
            carry(name, rank, OnlyTheSenderCanLoad(), slots)
        except ModuleNotFoundError as error:
            return has(error, name, "from rank 0", "module_only_the_sender_has"), error.__cause__.name, slots

    assert quiet(body)[1] == (True, "module_only_the_sender_has", ["old", "old"])


@pytest.mark.parametrize("bare", [(), (1,)])
def test_a_size_from_another_call_is_refused(bare):
    def body(rank):
        dist.all_gather(list(torch.zeros(2, 2)), torch.ones(2)) if rank else dist.all_gather_object([None] * 2, "x")

    refused(body, "all_gather_object", "another call|different calls", bare=bare)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("bare", [(), (0,), (1,)])
def test_received_objects_are_as_with_stock(name, bare):
    def body(rank):
        tensor, blob = torch.arange(100_000.0), b"x" * 300_000
        got = carry(
            name,
            rank,
            [tensor, tensor, tensor[5:], blob, bytearray(blob), tensor.numpy(), list(range(50_000))],
        )
        if rank:
            got[0][5] = -1
            return (
                [type(each) for each in got],
                got[0] is got[1],
                got[2][0].item(),
                got[3] == blob,
                got[5].flags.writeable,
                got[6][-1],
            )

    assert quiet(body, bare=bare) == quiet(body, mode="off")


@pytest.mark.parametrize("name", CALLS)
def test_payloads_on_both_sides_of_the_size_that_is_copied(name):
    def body(rank):
        payloads = [bytes(range(256)) * 255 + b"x" * extra for extra in range(220, 260)] + [b"", None]
        return [carry(name, rank, payload) == payload for payload in payloads]

    assert all(quiet(body)[1])


def test_the_bytes_on_the_wire_are_upstreams():
    def body(rank):
        payload, extra = {"blob": b"x" * 200_000, "text": "é" * 9}, ("cpu", None)
        count = len([each for each in inspect.signature(c10d._object_to_tensor).parameters if each != "weights_only"])
        data, size = c10d._object_to_tensor(payload, *extra[: count - 1])
        return bytes(data.tolist()), data.dtype, size.tolist(), size.dtype

    assert quiet(body) == quiet(body, mode="off")


def test_a_replaced_unpickler_is_obeyed():
    class Restricted(pickle.Unpickler):
        def find_class(self, module, name):
            raise pickle.UnpicklingError("forbidden")

    def body(rank):
        c10d._unpickler = Restricted
        carry("broadcast_object_list", rank, [b"x" * 200_000, io.BytesIO])

    refused(body, "forbidden")


@since(2, 16)
@pytest.mark.parametrize("name", CALLS)
def test_weights_only_keeps_refusing(name):
    def body(rank):
        allowed = carry(name, rank, torch.ones(100_000), weights_only=True)
        try:
            carry(name, rank, [b"x" * 200_000, OnlyTheSenderCanLoad()], weights_only=True)
        except pickle.UnpicklingError as error:
            return rank and allowed.sum().item(), "Weights only load failed" in str(error)

    assert quiet(body)[1] == (100_000, True)


def summed(value):
    total = torch.tensor([[value, 7.0], [value, 7.0]])
    dist.all_reduce(total[:, 0])
    return total.tolist()


class Metric:
    """Like a metric that syncs its state whenever it is saved or loaded."""

    def __reduce__(self):
        return summed, (summed(0.5)[0][0],)


@pytest.mark.parametrize("pickling", ["on", "off"])
def test_an_object_may_make_calls_of_its_own(pickling):
    def body(rank):
        gathered = [None, None]
        dist.all_gather_object(gathered, Metric())
        return gathered

    assert repaired("strided_views", body, env={"OBJECT_PICKLING": pickling}) == [[[[2, 7], [2, 7]]] * 2] * 2
