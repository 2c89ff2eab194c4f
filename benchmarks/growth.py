"""Growth of peak resident memory against the buffer's size, wide, beside the peers"""

from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from .measure import require_disk
from .peers import PEERS, Mmbuf
from .remote import remote
from .workloads import WIDE_BYTES

_GIGABYTES = (1, 2, 4, 8)  # as added
_OURS = 'mmbuf, memory="256MB"'


def run(folder: Path, scale: float) -> None:
    sizes = [size * scale for size in _GIGABYTES]
    require_disk(folder, 1.1e9 * sizes[-1])
    print(f"  {'':24}{''.join(f'{size:7g} GB' for size in sizes)}")
    peaks: dict[str, list[float]] = {}
    for name, make in ({_OURS: partial(Mmbuf, memory="256MB")} | PEERS).items():
        with remote(make, folder / "buffer", "wide") as ask:
            for size in sizes:
                ask("fill", int(size * 1e9 / (2 * WIDE_BYTES)))
                ask("sample", 2)
                peaks.setdefault(name, []).append(ask("growth") / 1e9)
        print(f"  {name:24}{''.join(f'{peak:7.2f} GB' for peak in peaks[name])}", flush=True)
    _draw(sizes, peaks).savefig(picture := folder.parent / "memory.png", dpi=110)
    print(f"  drawn in {picture}")


def _draw(sizes: list[float], peaks: dict[str, list[float]]) -> Figure:
    figure = Figure((6.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for (name, values), marker in zip(peaks.items(), "o1234x", strict=True):
        is_ours = name == _OURS
        style = {"linewidth": 2.5 if is_ours else 0.8, "markersize": 6 if is_ours else 11}
        axes.plot(sizes, values, marker=marker, label=name, **style)
    ours = sizes[-1], peaks[_OURS][-1]
    axes.annotate(f"{ours[1]:.2f} GB", ours, (0, 7), textcoords="offset points", ha="center")
    axes.set(xlabel="transitions held, GB", ylabel="growth of resident memory, GB")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure
