"""Stable-Baselines3's `save_replay_buffer`: a pickle of rings of shape `(slots, n_envs, ...)`."""

from typing import Any

from ...fields import trees
from ..containers.columns import Tree, but_not, of_environment, ring
from ..containers.pickles.arrays import number
from ..containers.pickles.nodes import StoredArray, class_name, entries
from .common import naming
from .common.reading import Archive, Reading, Trajectories, Trajectory

_SETTINGS = {"buffer_size", "n_envs", "pos", "full"}
_FIELDS = {
    "observations": "obs",
    "next_observations": "next_obs",
    "actions": "action",
    "rewards": "reward",
    "dones": "terminated",
    "timeouts": "truncated",
}


def read(reading: Reading) -> Archive | None:
    state = entries(reading.pickled)
    if state is None or not {*_SETTINGS, "observations", "actions", "dones"} <= set(state):
        return None
    slots, envs, cursor = (number(state[name]) for name in ("buffer_size", "n_envs", "pos"))
    fields = _fields(state, slots, envs, reading)
    is_full = bool(number(state["full"]))
    oldest, rows = (cursor % max(1, slots), slots) if is_full else (0, cursor)
    shares_frames = "next_obs" not in fields
    if shares_frames and rows == slots > 0:  # The newest next observation has taken one slot.
        oldest, rows = (oldest + 1) % slots, rows - 1
    _remark(state, reading)

    def trajectories() -> Trajectories:
        for env in range(envs):
            own = of_environment(fields, env)
            ordered = ring(own, slots, oldest, rows)
            if shares_frames:
                ordered["obs"] = ring(own["obs"], slots, oldest, rows + 1)
            if "truncated" in ordered:
                ordered["terminated"] = but_not(ordered["terminated"], ordered["truncated"])
            yield Trajectory(_without_added_axes(ordered, state), rows, env, is_wrapped=is_full)

    return Archive("Stable-Baselines3", trajectories)


def _fields(state: dict[Any, Any], slots: int, envs: int, reading: Reading) -> Tree:
    fields = {}
    for name, node in state.items():
        if name in _FIELDS and node is not None:
            fields[_FIELDS[name]] = reading.pickled_arrays_in(node, name)
        elif str(name).startswith("_"):
            continue
        elif type(node) is StoredArray and node.shape[:2] == (slots, envs):
            fields[name] = reading.pickled_arrays_in(node, name)
        elif (type(node) is StoredArray and node.shape) or class_name(node) == "_reconstruct":
            reading.leave_out(name)
    fields = naming.per_step(fields, slots, reading)
    for _, column in trees.walk(fields):
        if column.shape[1:2] != (envs,):
            raise ValueError(f"{column} has no axis for its {envs:,} environments")
    return fields


def _without_added_axes(fields: Tree, state: dict[Any, Any]) -> Tree:
    """A `Discrete` value is stored with the shape `(1,)`."""

    def plain(node: Any, space: Any) -> Any:
        if type(node) is dict:
            spaces = entries((entries(space) or {}).get("spaces")) or {}
            return {key: plain(child, spaces.get(key)) for key, child in node.items()}
        return node.squeezed() if class_name(space) == "Discrete" else node

    spaces = {"obs": "observation_space", "next_obs": "observation_space", "action": "action_space"}
    return {name: plain(node, state.get(spaces.get(name))) for name, node in fields.items()}


def _remark(state: dict[Any, Any], reading: Reading) -> None:
    if class_name(state.get("action_space")) == "Box":
        reading.note(
            "its actions are kept as Stable-Baselines3 stores them, scaled to [-1, 1], and not as "
            "the environment saw them"
        )
    if state.get("handle_timeout_termination") is not True:
        reading.note("it does not record timeouts, so they count as terminated")
    if state.get("next_observations") is None:
        reading.note("optimize_memory_usage has lost each episode's final observation")
