"""Turns the figures that benchmark.py measured into Markdown tables and a chart."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

CHARTED = ["gpu-gguf", "gpu-models", "gpu-kernels", "gpu-networks", "cpu-models", "cpu-arrays", "cpu-networks"]
WIN, LOSS = "#2a7f62", "#c0504d"


@dataclass
class Figure:
    name: str
    unit: str
    ours: float
    peer: str | None = None
    theirs: float | None = None

    def speedup(self) -> float | None:
        """How many times as fast as the peer ferrofuse is."""
        if self.theirs is None:
            return None
        return self.ours / self.theirs if self.unit.endswith("/s") else self.theirs / self.ours


@dataclass
class Results:
    """One run of a suite."""

    machine: str
    commit: str
    figures: list[Figure]

    @staticmethod
    def load(path: Path) -> "Results":
        stored = json.loads(path.read_text())
        return Results(stored["machine"], stored["commit"], [Figure(**row) for row in stored["figures"]])

    def save(self, path: Path) -> None:
        """Writes a figure on each line."""
        rows = ",\n".join(json.dumps(asdict(figure), ensure_ascii=False) for figure in self.figures)
        path.write_text(
            f'{{"machine": {json.dumps(self.machine)}, "commit": "{self.commit}", "figures": [\n{rows}\n]}}\n'
        )

    def short_machine(self) -> str:
        card = re.match(r"NVIDIA (\w+)", self.machine)
        return card[1] if card else "CPU"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(figures: list[Figure]) -> str:
    has_peers = any(figure.peer for figure in figures)
    rows = [["", "unit", "ferrofuse", "peer", "times as fast"], ["---", "---", "---:", "---:", "---:"]]
    for figure in figures:
        peer = f"{number(figure.theirs)} ({figure.peer})" if figure.theirs else ""
        speedup = f"{figure.speedup():.2f}" if figure.theirs else ""
        rows.append([figure.name, figure.unit, number(figure.ours), peer, speedup])
    return "".join(f"| {' | '.join(row if has_peers else row[:3])} |\n" for row in rows)


def draw(suites: dict[str, Results], path: Path) -> None:
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ferrofuse", "font.size": 9})
    from matplotlib import pyplot

    bars = [
        (f"{suites[suite].short_machine()}: {figure.name} ({figure.peer})", speedup)
        for suite in CHARTED
        for figure in suites[suite].figures
        if (speedup := figure.speedup())
    ]
    chart, axes = pyplot.subplots(figsize=(8.5, 0.8 + 0.21 * len(bars)), layout="constrained")
    colours = [WIN if speedup >= 1 else LOSS for _, speedup in bars]
    drawn = axes.barh([name for name, _ in bars], [speedup - 1 for _, speedup in bars], left=1, color=colours)
    axes.bar_label(drawn, [f"{speedup:.2f}×" for _, speedup in bars], padding=3)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    speedups = [1.0, *(speedup for _, speedup in bars)]
    axes.set(xlim=(min(speedups) / 1.5, max(speedups) * 1.5), ylim=(len(bars), -1))
    axes.set_xlabel("times as fast as the peer")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    chart.savefig(path, metadata={"Date": None})


def write_report(folder: Path, page: Path) -> None:
    """Fills each `<!-- SUITE -->` ... `<!-- end -->` block of the page, and draws chart.svg in the folder."""
    suites = {file.stem: Results.load(file) for file in folder.glob("*.json")}
    text = page.read_text()
    for suite, results in suites.items():
        block = re.compile(f"(<!-- {suite} -->\n).*?(<!-- end -->)", re.DOTALL)
        caption = f"{results.machine}, at commit {results.commit}:"
        text = block.sub(f"\\g<1>{caption}\n\n{table(results.figures)}\\2", text)
    page.write_text(text)
    draw(suites, folder / "chart.svg")
