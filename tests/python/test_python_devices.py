"""The Python package on devices other than the CPU: a test double with streams, and wrappers."""

import pickle
import threading
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import plugbay as pb


def test_a_device_is_equal_to_itself_alone(queue_runtime):
    runtime = queue_runtime()
    first = runtime.device("queue")
    assert first == runtime.device("queue:0") == pb.ones(1, device=first).exp().device
    assert len({first, runtime.device("queue"), first.new_stream(), runtime.device("queue:1")}) == 3
    assert (first.name, first.runtime, first.members) == ("queue:0", runtime, [])
    assert pickle.loads(pickle.dumps(first)).name == "queue:0"


def test_a_missing_device_gives_the_reason(queue_runtime):
    with pytest.raises(ValueError, match="no device queue:2: there are queue:0 to queue:1"):
        queue_runtime().device("queue:2")
    with pytest.raises(RuntimeError, match=r"no device queue.*driver"):
        queue_runtime(driver="off").device("queue")


def test_an_op_runs_where_its_tensor_is_and_names_mean_that_runtimes_devices(queue_runtime):
    runtime = queue_runtime()
    x = pb.tensor([1.0, 2.0], device=runtime.device("cpu")).to("queue:1")
    y = pb.tensor([10.0, 20.0]) + x + np.array([100, 200])
    assert (y.device, y.device.runtime) == (runtime.device("queue:1"), runtime)
    assert y.numpy().flags.writeable and y.tolist() == [111, 222]


def test_placement_refuses_or_warns_for_a_block_and_its_thread(queue_runtime):
    x, y = pb.ones(2, device=queue_runtime().device("queue:1")), pb.ones(2)
    with pb.placement("refuse"):
        with pytest.raises(RuntimeError, match="runs on queue:1, but input 1 is on cpu:0"):
            x + y
        elsewhere = []
        thread = threading.Thread(target=lambda: elsewhere.append((x + y).tolist()))
        thread.start()
        thread.join()
        assert elsewhere == [[2, 2]] and (x[1:] + 1).tolist() == [2]
        with pb.placement("warn"), pytest.warns(pb.PlacementWarning, match="Sub") as caught:
            x - y
    assert caught[0].filename == __file__
    assert (x + y).tolist() == [2, 2]


def test_fallback_warns_at_the_callers_line_and_can_be_made_an_error(queue_runtime):
    device = queue_runtime(kernels="Add").device("queue")
    x = pb.tensor([0.0, 1.0], device=device)
    with pytest.warns(pb.FallbackWarning, match="Erf ran on the CPU") as caught:
        x.erf()
    assert caught[0].filename == __file__ and device.fallbacks == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error", pb.FallbackWarning)
        assert (x + x).tolist() == [0, 2]
        with pytest.raises(pb.FallbackWarning):
            x.erf()


def test_bad_data_is_reported_when_read_or_in_synchronous_mode_at_once(queue_runtime):
    x = pb.tensor([1.0, 2.0], device=queue_runtime(delay_us=5000).device("queue"))
    late = x[[7]]
    with pytest.raises(IndexError, match="Gather"):
        late.numpy()
    with pb.synchronous(), pytest.raises(IndexError, match="Gather"):
        x[[7]]


def test_memory_is_counted_and_running_out_is_a_memory_error(queue_runtime):
    device = queue_runtime(memory=4 << 20).device("queue")
    kept = pb.tensor(np.zeros(1 << 20, np.uint8), device=device)
    assert device.memory().in_use == kept.size
    with pytest.raises(MemoryError, match="queue:0"):
        pb.tensor(np.zeros(8 << 20, np.uint8), device=device)
    del kept
    device.synchronize()
    device.release_cached_memory()
    assert (device.memory().in_use, device.memory().cached) == (0, 0)


@pytest.mark.filterwarnings("ignore::plugbay.FallbackWarning")
def test_the_parallel_device_gives_the_whole_batchs_gradient(queue_runtime):
    runtime = queue_runtime()
    both = pb.parallel([runtime.device("queue:0"), runtime.device("queue:1")])
    data = np.arange(10, dtype=np.float32).reshape(5, 2)
    batch, w = both.shard(data), pb.tensor([[1.0], [2.0]], device=runtime.device("cpu"))
    assert batch.shape == (-1, 2) and "parallel(queue:0, queue:1)" in repr(batch)
    assert [(it.shape, it.device) for it in batch.unpack()] == [
        ((3, 2), both.members[0]),
        ((2, 2), both.members[1]),
    ]
    with pb.Tape(w) as tape:
        total = (batch @ w).sum().all_reduce().unpack()[0]
    assert total.item() == (data @ [1, 2]).sum()
    assert_allclose(tape.gradient(total, w), data.sum(0)[:, None])
    assert [it.item() for it in both.pack([1.0, 4.0]).all_reduce("mean").unpack()] == [2.5, 2.5]
    with pytest.raises(RuntimeError, match="unpack"):
        batch.numpy()
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(both)


def test_the_inspector_logs_from_any_thread_and_counts_what_it_verified(queue_runtime):
    lines, runtime = [], queue_runtime()
    inspector = pb.Inspector(log=lines.append, verify=True)
    both = pb.parallel(inspector.wrap(runtime.device(f"queue:{n}")) for n in range(2))
    x = pb.tensor([1.0, 2.0], device=both)
    assert [part.tolist() for part in (x + x).unpack()] == [[2, 4]] * 2
    assert lines == ["Add(float32[2], float32[2]) -> float32[2]: matches the CPU"] * 2
    assert (inspector.matched, inspector.unchecked) == (2, 0)


def test_a_warning_is_raised_in_the_thread_that_caused_it(queue_runtime):
    def meanwhile(line):
        thread = threading.Thread(target=lambda: elsewhere.append(pb.ones(1).tolist()))
        thread.start()
        thread.join()

    elsewhere, device = [], queue_runtime(kernels="Add").device("queue")
    x = pb.tensor([1.0, 2.0], device=pb.Inspector(log=meanwhile).wrap(device))
    elsewhere.clear()
    with warnings.catch_warnings(action="error"), pytest.raises(pb.FallbackWarning, match="Exp"):
        x.exp()
    assert elsewhere == [[1]]
