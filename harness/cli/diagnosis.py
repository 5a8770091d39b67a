"""What `harness doctor` prints."""

import json
import textwrap
from collections import Counter
from dataclasses import asdict

from harness.commands.doctor import Diagnosis, Finding
from harness.errors import first_few

_INDENT = " " * 24
_MOST_NODES = 4


def as_text(diagnosis: Diagnosis) -> str:
    lines = []
    for finding in _without_repeats(diagnosis.findings):
        first, *rest = f"{_where(finding)}{finding.text}".splitlines()
        lines += [f"{finding.state:<8} {finding.check:<14} {first}", *(_INDENT + line for line in rest)]
        if finding.remedy:
            lines.append(textwrap.indent(f"remedy: {finding.remedy}", _INDENT))
    counts = Counter(finding.state for finding in diagnosis.findings)
    verdict = "A job can run here" if diagnosis.ok else f"A job cannot run here: {counts['fatal']} fatal problem(s)"
    warnings = f", with {counts['warning']} warning(s)" if counts["warning"] else ""
    return "\n".join([*lines, "", f"{verdict}{warnings}."])


def as_json(diagnosis: Diagnosis) -> str:
    return json.dumps({"ok": diagnosis.ok, "findings": list(map(asdict, diagnosis.findings))}, ensure_ascii=False)


def _without_repeats(findings: list[Finding]) -> list[Finding]:
    """Group the findings by check, and keep only the first of each check's that are `ok`."""
    shown = []
    for check in dict.fromkeys(finding.check for finding in findings):
        own = [finding for finding in findings if finding.check == check]
        shown += [each for each in own if each.state == "ok"][:1] + [each for each in own if each.state != "ok"]
    return shown


def _where(finding: Finding) -> str:
    if not finding.nodes:
        return ""
    return f"node {first_few(finding.nodes, _MOST_NODES)}: "
