"""The generated part of docs/operators.md."""

import re
import textwrap
from collections import defaultdict
from pathlib import Path

import torch
from judging import RIGHT, VERDICTS, Outcome

MARKER = "<!-- `make conformance` writes everything below. -->"
FAMILIES = ("nn.functional", "linalg", "special", "fft", "masked", "signal.windows", "sparse")


def write_table(page: Path, outcomes: dict[str, Outcome]) -> None:
    by_verdict: dict[str, dict[str, list[str]]] = {verdict: defaultdict(list) for verdict in VERDICTS}
    for name, outcome in sorted(outcomes.items(), key=lambda pair: pair[0].lower()):
        family = next((family for family in FAMILIES if name.startswith(f"{family}.")), "")
        by_verdict[outcome.verdict][family].append(name.removeprefix(f"{family}."))
    counts = {verdict: sum(map(len, families.values())) for verdict, families in by_verdict.items()}
    totals = (
        f"With PyTorch {torch.__version__.partition('+')[0]}, on {sum(x.samples for x in outcomes.values()):,} samples,"
        f" {sum(counts[verdict] for verdict in RIGHT)} of {len(outcomes)} entries are right:"
        f" {', '.join(f'{counts[verdict]} {verdict}' for verdict in RIGHT)}."
        f" Of the rest, {', '.join(f'{counts[verdict]} {verdict}' for verdict in VERDICTS[len(RIGHT) :])}."
    )
    lines = [MARKER, "", textwrap.fill(totals, 120), "", "| Verdict | In | Entries |", "|---|---|---|"]
    for verdict, families in by_verdict.items():
        for family in ("", *FAMILIES):
            if family in families:
                names = " ".join(f"`{name}`" for name in families[family])
                lines.append(f"| {verdict} | `{f'torch.{family}'.rstrip('.')}` | {names} |")
    page.write_text(page.read_text().partition(MARKER)[0] + "\n".join(lines) + "\n")


def read_table(page: Path) -> dict[str, str]:
    """Each entry's verdict."""
    rows = re.findall(r"^\| (\w+) \| `(torch\S*)` \| (.*) \|$", page.read_text().partition(MARKER)[2], re.MULTILINE)
    return {
        f"{family}.{name.strip('`')}".removeprefix("torch."): verdict
        for verdict, family, names in rows
        for name in names.split()
    }
