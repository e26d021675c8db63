"""Write the report of a diagnosis: the table, the verdict and the plot."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

from diagnosis import modes
from diagnosis.modes import Evidence
from diagnosis.reference import error_of
from diagnosis.verdict import Finding

ORDER = [
    modes.SAVED_TRAINER,
    modes.SAVED_ENGINE,
    modes.TRAINER,
    modes.REPLAYED,
    modes.UNCOMPILED,
    modes.UNSHARED,
    modes.UNPACKED,
    modes.ENGINE,
    modes.INDUCTOR,
    modes.GRAPHS,
    modes.EAGER,
    modes.DISK,
    modes.AWAKE,
    modes.PLAIN,
    modes.UNFUSED,
    modes.NO_BURSTS,
    modes.UNCACHED,
    modes.ALONE,
    modes.AT_ONE,
    modes.PREFILL,
    modes.FP8,
]
PLOTTED = [modes.TRAINER, modes.ENGINE, modes.PREFILL, modes.SAVED_TRAINER, modes.SAVED_ENGINE]
BINS = 16

_Line = dict[str, str | float | None]  # one line of the table, by column


def table(evidence: Evidence) -> list[_Line]:
    lines = []
    for name in sorted(evidence.rows, key=ORDER.index):
        row = evidence.rows[name]
        line: _Line = {"mode": name, "temp": row.sampling.temperature, "tokens": len(row.gaps), "error": row.error}
        for title, half in zip(("short", "long"), row.halves(evidence.long_from), strict=True):
            line[title] = half.error if half else None
            line[f"{title} limit"] = half.limit if half else None
        line["tok/s"] = row.tokens_per_second
        line["result"] = "ok" if row.passes(evidence.long_from) else "FAIL"
        lines.append(line)
    return lines


def describe(finding: Finding) -> str:
    kind = "Fault" if finding.is_fault else "Warning"
    text = f"{kind}: {finding.cause}. {finding.detail}"
    if finding.cure:
        text += f"\n  Override: {finding.cure}"
    elif finding.is_fault:
        text += "\n  No override fixes this."
    return text


def plot(evidence: Evidence, path: Path) -> None:
    axes = Figure(figsize=(8, 4.5), layout="constrained").add_subplot()
    curves = {}
    for name in PLOTTED:
        if name in evidence.rows:
            row = evidence.rows[name]
            curves[name] = row.positions, row.gaps
    engine = evidence.rows[modes.ENGINE]
    if engine.rounding.any():
        curves["transformers in the run's dtype"] = engine.positions, engine.rounding
    for name, (positions, gaps) in curves.items():
        bin_of_token = positions * BINS // evidence.length
        bins = [bin_of_token == number for number in np.unique(bin_of_token)]
        excess = [max(error_of(gaps[members]) - 1, 1e-8) for members in bins]
        axes.semilogy([positions[members].mean() for members in bins], excess, marker="o", label=name)
    axes.set(xlabel="Position of the token", ylabel="Error against float32, less 1")
    axes.legend()
    axes.figure.savefig(path, dpi=110)  # type: ignore[union-attr]


def write_report(evidence: Evidence, findings: Sequence[Finding], folder: Path) -> str:
    """Write report.md, report.json and the plot to `folder`, and return the text of report.md."""
    lines = table(evidence)
    between = error_of(evidence.between_sides)
    faults = [finding.cause for finding in findings if finding.is_fault]
    formats = ["", "g", "", ".4f", ".4f", ".4f", ".4f", ".4f", ",.0f", ""]
    parts = [
        "The error is the mean of exp(abs(gap)) to the logprobs of transformers in float32.\n"
        f"A limit is what rounding explains. Long positions begin at {evidence.long_from:,}.",
        tabulate(lines, headers="keys", tablefmt="github", floatfmt=formats, intfmt=",", missingval="-"),
        f"Trainer against engine, as the guard sees it: {between:.4f}",
        *map(describe, sorted(findings, key=lambda finding: finding.is_fault)),
        f"Verdict: {', '.join(faults) or 'healthy'}",
    ]
    plot(evidence, folder / "error_by_position.png")
    facts = {"rows": lines, "trainer_against_engine": between, "findings": list(map(asdict, findings))}
    (folder / "report.json").write_text(json.dumps(facts, indent=2) + "\n")
    text = "\n\n".join(parts)
    (folder / "report.md").write_text(text + "\n", encoding="utf-8")
    return text
