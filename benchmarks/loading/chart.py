"""The chart of a run."""

from pathlib import Path

from benchmarks.loading.contenders import CONTENDERS, OURS, PLAIN


def draw(cases: list[dict], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shardload"})
    figure = Figure(figsize=(8.5, 1.4 + 0.32 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(CONTENDERS, "o|sv^Dx", strict=True):
        points = [
            (case["results"][PLAIN]["seconds"] / case["results"][name]["seconds"], row)
            for row, case in enumerate(cases)
            if name in case["results"]
        ]
        if points and name != PLAIN:
            size = 70 if name == OURS else 25
            axes.scatter(*zip(*points, strict=True), size, marker=marker, label=name, zorder=2)
    axes.axvline(1, color="grey", label=PLAIN)
    axes.set_yticks(range(len(cases)), [case["case"] for case in cases])
    axes.invert_yaxis()
    axes.set_xlim(left=0)
    axes.set_xlabel("Times the speed of the plain safetensors loop")
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, metadata={"Date": None})
