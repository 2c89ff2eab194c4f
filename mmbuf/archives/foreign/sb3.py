"""Stable-Baselines3's `save_replay_buffer`: a pickle of rings of shape `(slots, n_envs, ...)`."""

from typing import Any

from ...fields import trees
from ..containers.columns import Column, Tree, but_not, each, ring
from ..containers.pickled import class_name, columns_in, entries, number
from ..containers.raw import in_file
from .common import naming
from .common.reading import Archive, Probe, Request, Run, Runs

_SETTINGS = {"buffer_size", "n_envs", "pos", "full"}
_FIELDS = {
    "observations": "obs",
    "next_observations": "next_obs",
    "actions": "action",
    "rewards": "reward",
    "dones": "terminated",
    "timeouts": "truncated",
}


def read(probe: Probe, request: Request) -> Archive | None:
    state = entries(probe.pickled)
    if state is None or not {*_SETTINGS, "observations", "actions", "dones"} <= set(state):
        return None
    slots, envs, cursor = (number(state[name]) for name in ("buffer_size", "n_envs", "pos"))
    fields = _fields(state, slots, envs, request)
    is_full = bool(number(state["full"]))
    oldest, rows = (cursor % max(1, slots), slots) if is_full else (0, cursor)
    shares_frames = "next_obs" not in fields
    if shares_frames and rows == slots > 0:  # The newest next observation has taken one slot.
        oldest, rows = (oldest + 1) % slots, rows - 1
    _remark(state, request)

    def runs() -> Runs:
        for env in range(envs):
            own = each(fields, lambda column: column.lane(env))  # noqa: B023
            ordered = ring(own, slots, oldest, rows)
            if shares_frames:
                ordered["obs"] = ring(own["obs"], slots, oldest, rows + 1)
            if "truncated" in ordered:
                ordered["terminated"] = but_not(ordered["terminated"], ordered["truncated"])
            yield Run(_without_added_axes(ordered, state), rows, env, is_wrapped=is_full)

    return Archive("Stable-Baselines3", runs)


def _fields(state: dict[Any, Any], slots: int, envs: int, request: Request) -> Tree:
    fields = {}
    for name, node in state.items():
        if name in _FIELDS and node is not None:
            fields[_FIELDS[name]] = columns_in(node, in_file(request.path), name)
        elif class_name(node) in ("_reconstruct", "_frombuffer") and str(name)[:1] != "_":
            extra = columns_in(node, in_file(request.path), name)
            if isinstance(extra, Column) and extra.shape[:2] == (slots, envs):
                fields[name] = extra
            else:
                request.leave_out(name)
    fields = naming.per_step(fields, slots, request)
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


def _remark(state: dict[Any, Any], request: Request) -> None:
    if class_name(state.get("action_space")) == "Box":
        request.note(
            "its actions are kept as Stable-Baselines3 stores them, scaled to [-1, 1], and not as "
            "the environment saw them"
        )
    if state.get("handle_timeout_termination") is not True:
        request.note("it does not record timeouts, so they count as terminated")
    if state.get("next_observations") is None:
        request.note("optimize_memory_usage has lost each episode's final observation")
