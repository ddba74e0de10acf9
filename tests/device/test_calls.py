"""What a DeviceReplay takes and refuses, and that its calls never need a value from the device."""

import os
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import replaybank as rb
from device.simulator import (
    DEVICE,
    Recorder,
    Simulator,
    assert_rows_of,
    demonstrations,
    make,
    same,
    tensors,
)
from replaybank._device.face import device_store_of
from replaybank._nested import leaves, named_leaves

BACKEND = os.environ.get("REPLAYBANK_COMPILER", "aot_eager")


def layout(batch):
    return {name: (leaf.shape, leaf.dtype) for name, leaf in named_leaves(batch)}


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("with_demos", [False, True])
def test_it_runs_on_the_meta_device_which_has_no_values(n_step, with_demos):
    options = {"n_step": n_step, "demos": demonstrations() if with_demos else None}
    replay, simulator = make(8, device="meta", **options), Simulator()
    for _ in range(4):
        step = tensors(simulator.step(), "meta")
        replay.add(**step)
    device_store_of(replay).add(**step, where=step["truncated"])
    device_store_of(replay).cut(step["truncated"])
    batch, real = replay.sample(5), simulator.fill(1, make(8, **options))
    assert all(leaf.is_meta for leaf in leaves(batch))
    assert layout(batch) == layout(real.sample(5)) and replay.nbytes == real.nbytes
    for call in (len, type(replay).to_buffer):
        with pytest.raises(rb.InputError, match="meta device"):
            call(replay)


def test_every_step_runs_the_same_operations_and_none_has_a_tensor_of_the_host():
    """So replaying the record of one, as a CUDA graph does, serves for all."""
    replay, simulator, records = (
        make(8, device="meta", n_step=3, demos=demonstrations()),
        Simulator(),
        [],
    )
    for _ in range(5):
        step = tensors(simulator.step(), "meta")
        with Recorder() as record:
            replay.add(**step)
            replay.sample(6)
        records.append(record)
    assert all(r.operations == record.operations and r.devices == {"meta"} for r in records)


def test_a_trace_of_one_step_and_draw_serves_for_later_ones():
    """Python does not run again, so this fails if any state is outside the tensors."""
    simulator, options = Simulator(), {"n_step": 3, "demos": demonstrations(), "demo_share": 0.3}
    traced, plain = make(12, **options), make(12, **options)
    structure = torch.utils._pytree.tree_structure(first := tensors(simulator.step()))

    def step(replay, values):
        replay.add(**torch.utils._pytree.tree_unflatten(values, structure))
        return leaves(replay.sample(7))

    graph = make_fx(lambda values: step(traced, values))(leaves(first))
    step(plain, leaves(first))
    for _ in range(10):
        values = leaves(tensors(simulator.step()))
        assert all(map(torch.equal, graph(values), step(plain, values)))


@pytest.mark.parametrize("with_demos", [True] if BACKEND == "aot_eager" else [False, True])
def test_it_compiles_to_one_graph_that_gives_the_same_batches(with_demos):
    options = {"n_step": 3, "demos": demonstrations()} if with_demos else {}
    simulator, replays = Simulator(), [make(12, **options), make(12, **options)]

    def step(replay, values):
        replay.add(**values)
        batch = replay.sample(16)
        return batch, batch.reward + batch.next_obs["critic"]

    simulator.fill(1, *replays)
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend=BACKEND)
    for number in range(12):
        values = tensors(simulator.step())
        with torch._dynamo.config.patch(error_on_recompile=number > 0):
            batch, target = compiled(replays[0], values)
        expected, expected_target = step(replays[1], values)
        assert same(batch, expected) and torch.equal(target, expected_target)
    assert replays[0].to_buffer().read() == replays[1].to_buffer().read()


def test_a_draw_compiles_while_jax_is_yet_to_learn_of_batches(monkeypatch):
    replay, other = Simulator().fill(1, make()), Simulator().fill(1, make())
    monkeypatch.setattr(rb._batch, "_unknown_to_jax", True)
    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(tree_util="it must not be used"))
    assert same(torch.compile(replay.sample, fullgraph=True, backend="eager")(9), other.sample(9))


def test_the_compiler_knows_that_its_tensors_stay_in_place():
    """Or it would not use CUDA graphs for a step, which writes to them."""
    replay, static = Simulator().fill(1, make(n_step=3)), {}

    def note(graph, inputs):
        nodes = graph.graph.find_nodes(op="placeholder")
        static.update({n.name: "_dynamo_static_input_type" in n.meta["tensor_dict"] for n in nodes})
        return graph

    torch.compiler.reset()
    torch.compile(replay.sample, fullgraph=True, backend=note)(5)
    assert len(static) > 10 and all(static.values()), static


def test_the_first_step_can_be_compiled_too():
    replay, step = make(), tensors(Simulator().step())
    torch.compile(replay.add, fullgraph=True, backend="eager")(**step)
    assert same(replay.sample(9), Simulator().fill(1, make()).sample(9))


def changed(step, path, change):
    name, _, key = path.partition(".")
    return {
        **step,
        name: {**step[name], key: change(step[name][key])} if key else change(step[name]),
    }


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        ("obs.policy", lambda x: x[:3], r"obs.policy must have shape \(4, 2\), not \(3, 2\)"),
        ("next_obs.policy", lambda x: x[:, :1], r"next_obs.policy must have shape \(4, 2\)"),
        ("next_obs.critic", lambda x: x.half(), "must be torch.float64, not torch.float16"),
        ("next_obs", lambda x: {"policy": x["policy"]}, "must be a dict with keys"),
        ("next_obs", lambda x: {**x, "more": x["policy"]}, "must be a dict with keys"),
        ("next_obs", lambda x: None, "must be a dict with keys .* not NoneType"),
        ("action", lambda x: x.to("meta"), f"action must be on {DEVICE.type}.*, not meta"),
        ("action", lambda x: x.cpu().numpy(), "action must be a tensor on .*, not ndarray"),
        ("action", lambda x: x[0], r"action must have shape \(4,\), not \(\)"),
        ("reward", lambda x: x[:, None], r"reward must have shape \(4,\), not \(4, 1\)"),
        ("reward", lambda x: x * 1j, "real numbers"),
        ("reward", lambda x: 1.0, "reward must be a tensor"),
        ("terminated", lambda x: x.long(), "terminated must be torch.bool, not torch.int64"),
        ("truncated", lambda x: x[:1], "truncated must have shape"),
        ("next_known", lambda x: x.float(), "next_known must be torch.bool"),
    ],
)
@pytest.mark.parametrize("earlier", [0, 3])
def test_a_wrong_step_is_refused_and_changes_nothing(path, change, message, earlier):
    simulator, replay, other = Simulator(), make(), make()
    simulator.fill(earlier, replay, other)
    with pytest.raises(rb.InputError, match=message):
        replay.add(**changed(tensors(Simulator().step()), path, change))
    assert replay.nbytes == other.nbytes
    assert same(simulator.fill(2, replay, other).sample(30), other.sample(30))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 3}, "capacity must be at least 4"),
        ({"envs": 0}, "num_envs must be at least 1"),
        ({"n_step": 0}, "n_step"),
        ({"gamma": 1.5}, "gamma"),
        ({"gamma": None}, "gamma"),
        ({"demo_share": 2}, "demo_share"),
        ({"seed": -1}, "seed"),
        ({"device": "gpu"}, "cannot use device='gpu'"),
        ({"device": "cuda:99"}, "cannot use device='cuda:99'"),
        ({"device": torch.float32}, "device must be"),
        ({"demos": "demos.npz"}, "demos must be a Buffer"),
        ({"demos": rb.Buffer(5)}, "demos is empty"),
        ({"demos": demonstrations(ends=0, timeouts=1, withheld=1)}, "demos has no step"),
    ],
)
def test_wrong_settings_are_refused(options, message):
    with pytest.raises(rb.InputError, match=message):
        make(**options)


def test_steps_must_be_like_the_demonstrations():
    step = changed(tensors(Simulator().step()), "obs.critic", lambda x: x.float())
    with pytest.raises(rb.InputError, match="obs.critic must be torch.float64 as in the demos"):
        make(demos=demonstrations()).add(**step)


def test_a_draw_needs_a_step_and_a_size():
    for replay in (make(), make(demos=demonstrations(), demo_share=0)):
        with pytest.raises(rb.NothingToSampleError, match="no step has been added"):
            replay.sample(1)
        assert replay and len(replay) == len(replay.to_buffer()) == 0
    for size in (0, -1, 1.5, True, None):
        with pytest.raises(rb.InputError, match="batch_size"):
            Simulator().fill(1, make()).sample(size)


def test_a_capacity_that_does_not_fit_is_named():
    replay, obs = make(4000), torch.zeros((), device=DEVICE).expand(4, 2**40)
    with pytest.raises(rb.OutOfMemoryError, match="lower the capacity"):
        replay.add(
            **{
                **tensors(Simulator().step()),
                "obs": obs,
                "next_obs": obs[0, 0].clone().expand_as(obs),
            }
        )
    assert len(Simulator().fill(1, replay)) == 4


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int8", "uint16", "float16", "bfloat16", "float8_e4m3fn"]
)
def test_any_dtype_and_nesting_comes_back_as_it_went_in(dtype):
    dtype, replay, step = getattr(torch, dtype), make(envs=2), tensors(Simulator(2, 0, 0).step())
    frames = torch.arange(36, device=DEVICE).reshape(3, 2, 2, 3).to(dtype).transpose(2, 3)
    for now in (0, 1):
        obs, after = ({"a": (x, x[:, :0]), 3: {"b": x[:, 0, 0]}} for x in frames[now : now + 2])
        replay.add(**{**step, "obs": obs, "next_obs": after, "action": step["action"] + 2 * now})
    batch, flat = replay.sample(20), frames.flatten(0, 1).float()
    assert batch.obs["a"][0].dtype == dtype and batch.obs["a"][1].shape == (20, 0, 2)
    assert torch.equal(batch.obs["a"][0].float(), flat[batch.action])
    assert torch.equal(batch.next_obs[3]["b"].float(), flat[batch.action + 2, 0, 0])
    assert not batch.truncated.any() and all(leaf.is_contiguous() for leaf in leaves(batch))
    assert replay.to_buffer().read().obs["a"][0].tolist() == flat[:4].tolist()


def test_tensordicts_gradients_inference_mode_and_reused_tensors_make_no_difference():
    tensordict = pytest.importorskip("tensordict")
    simulator, plain = Simulator(), make()
    with torch.inference_mode():
        replay = make()
        simulator.fill(1, replay, plain)
    for _ in range(4):
        step = tensors(simulator.step())
        plain.add(**step)
        step["obs"] = tensordict.TensorDict(dict(reversed(step["obs"].items())), [4])
        step["reward"] = step["reward"].double().requires_grad_()
        step["next_obs"]["policy"].requires_grad_()
        replay.add(**step)
        for leaf in leaves(step):
            leaf.detach().zero_()
    for leaf in leaves(replay.sample(30)) + leaves(plain.sample(30)):
        assert not leaf.requires_grad
        leaf.zero_()
    assert same(replay.sample(30), plain.sample(30))


def test_it_warns_once_of_an_obs_that_the_simulator_has_overwritten():
    replay, step = make(), tensors(Simulator().step())
    with pytest.warns(rb.ReplayWarning, match="obs.critic and next_obs.critic .* clone it"):
        replay.add(**changed(step, "next_obs.critic", lambda _: step["obs"]["critic"]))
    replay.add(**{**step, "next_obs": step["obs"]})


def test_each_observation_is_stored_once():
    obs, step = torch.zeros(4, 1000, device=DEVICE), tensors(Simulator(4, 0, 0).step())
    replay = make(400)
    for _ in range(150):
        replay.add(**{**step, "obs": obs, "next_obs": obs.clone()})
    assert len(replay) == 400 and 4000 < replay.nbytes / 400 < 4100


def test_a_step_that_is_interrupted_is_added_whole_or_not_at_all():
    def interrupted(at):
        replay, simulator, count = make(8), Simulator(), iter(range(1000))
        simulator.fill(3, replay)

        def before(operation):
            if operation is torch.ops.aten.index_copy_.default and next(count) == at:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt), Recorder(before):
            simulator.fill(1, replay)
        return simulator.fill(1, replay).sample(30)

    whole = Simulator().fill(5, make(8)).sample(30)
    assert all(same(interrupted(at), whole) for at in range(13))


def test_one_thread_can_add_while_another_draws():
    replay, buffer = make(8, n_step=1), rb.Buffer(1000)
    Simulator(resets=0, withheld=0).fill(61, buffer)
    simulator, batches = Simulator(resets=0, withheld=0), []
    adding = threading.Thread(target=simulator.fill, args=(60, simulator.fill(1, replay)))
    adding.start()
    while adding.is_alive() and len(batches) < 60:
        batches.append(replay.sample(20))
    adding.join()
    for batch in batches:
        assert_rows_of(batch, buffer)
