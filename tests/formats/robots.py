"""Small scripted robot datasets, whose frames show their episode and time."""

import json

import h5py
import numpy as np

import replaybank as rb

LENGTHS = (7, 1, 12, 4)


def frames(episode, count, shape=(64, 96, 3)):
    """Smooth frames, each of which is far from its neighbours."""
    ramp = sum(np.indices(shape)[axis] * 40 / side for axis, side in enumerate(shape))
    levels = (episode * 5 + np.arange(count)) * 37 % 110
    return (ramp * 3 / len(shape) + levels.reshape(-1, *[1] * len(shape))).astype(np.uint8)


def vectors(episode, count, width, dtype=np.float32):
    return np.random.default_rng([episode, width]).normal(episode, 1, (count, width)).astype(dtype)


def arm(episode, count):
    return {"state": vectors(episode, count, 3), "images": {"top": frames(episode, count)}}


def rows(nested, at):
    if isinstance(nested, tuple):
        return tuple(rows(child, at) for child in nested)
    return {k: rows(v, at) for k, v in nested.items()} if isinstance(nested, dict) else nested[at]


def demos(obs=arm, action=None, extras=None, lengths=LENGTHS):
    """Episodes that end in both ways, with final observations. The functions give their rows."""
    buffer = rb.Buffer(sum(lengths))
    for episode, count in enumerate(lengths):
        seen, last = obs(episode, count + 1), np.arange(count) == count - 1
        ids = buffer.extend(
            rows(seen, slice(-1)),
            action(episode, count) if action else vectors(episode, count, 2),
            np.arange(count) / 4,
            rows(seen, slice(1, None)),
            last & (episode % 2 == 0),
            last & (episode % 2 == 1),
            **(extras(episode, count) if extras else {}),
        )
        buffer.label(ids[0], task=f"=push <b>{episode % 2}</b>, «doucement»")
    buffer.info["fps"] = 10
    return buffer


def write_aloha(folder, lengths=LENGTHS, shape=(64, 96, 3)):
    folder.mkdir()
    for episode, count in enumerate(lengths):
        with h5py.File(folder / f"episode_{episode}.hdf5", "w") as file:
            file.attrs["sim"] = True
            file["action"] = vectors(episode, count, 14) + 1
            file["observations/qpos"] = vectors(episode, count, 14)
            file["observations/qvel"] = vectors(episode, count, 14) / 2
            for shift, camera in enumerate(("top", "wrist")):
                file[f"observations/images/{camera}"] = frames(episode + shift, count, shape)
    return folder


def write_robomimic(path, cameras=True, lengths=LENGTHS):
    widths = {"object": 10, "robot0_eef_pos": 3, "robot0_eef_quat": 4, "robot0_gripper_qpos": 2}
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs["env_args"] = json.dumps(
            {"env_name": "Lift", "env_kwargs": {"control_freq": 20}}
        )
        for episode, count in enumerate(lengths):
            demo = data.create_group(f"demo_{episode}")
            obs = {
                name: vectors(episode, count + 1, width, np.float64)
                for name, width in {**widths, "robot0_joint_pos": 7}.items()
            }
            obs |= {"agentview_image": frames(episode, count + 1, (84, 84, 3))} if cameras else {}
            for name, values in obs.items():
                demo[f"obs/{name}"], demo[f"next_obs/{name}"] = values[:-1], values[1:]
            demo["actions"] = vectors(episode, count, 7, np.float64)
            demo["rewards"] = demo["dones"] = np.arange(count) // max(1, count - 1)
    return path
