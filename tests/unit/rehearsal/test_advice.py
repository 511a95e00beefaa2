"""Following a rehearsal's advice about its flags never leads back to flags that have been tried."""

import graphlib
import itertools
import re
from dataclasses import replace

import pytest

from elasticjob.rehearsal.checks import advice, judge
from elasticjob.rehearsal.result import Result
from elasticjob.rehearsal.run import Ending, Hold
from tests.unit.rehearsal.simulation import ROUNDS, Script, rehearse

SETTINGS = list(itertools.product(["Auto", "InPlace", "Restart"], ["1:3", "N"]))
SCRIPTS = [
    *(Script(forgets=part) for part in ("", "weights", "momentum", "rate", "position", "average")),
    *(Script(**{habit: True}) for habit in ("own_batch", "sums_losses", "draws", "batch_norm", "pads")),
    Script(unseeded="weights"),
    Script(saves_every=1000),
]
REASONS = ["BackoffLimitExceeded", "UnsupportedScript", "DidNotResume", "NoProcessGroup", "StateDiffers", "StateLost"]
ENDINGS = [*((Ending.FAILED, reason) for reason in REASONS), (Ending.STUCK, ""), (Ending.FINISHED, "")]


def findings_under(policy, nodes, framework):
    """Those of every kind of script and of every early end."""
    mode = None if policy == "Restart" else "SameRun" if framework or policy == "InPlace" else "Auto"
    facts = {"framework": framework, "resize_mode": mode, "has_one_size": nodes == "N", "steps": 24}
    rounds = [(3 if nodes == "N" else ranks, 5) for ranks, _ in ROUNDS]
    results = [rehearse(script, rounds, **facts) for script in SCRIPTS]
    for (ending, reason), length in itertools.product(ENDINGS, (0, 2)):
        if reason != "UnsupportedScript" or policy == "InPlace":  # no other policy fails a job for that
            results.append(rehearse(Script(), rounds[:length], ending, reason=reason, **facts))
    if framework and policy == "Auto":
        held = facts | {"resize_mode": "Held", "hold": Hold("It gathers.", 0), "has_one_size": True}
        results += [rehearse(script, [(3, 5)] * len(ROUNDS), **held) for script in SCRIPTS]
    results.append(Result.of(judge.obstacles(replace(Script().run([], seed=1), framework=framework))))
    return [finding for result in results for finding in result.findings]


@pytest.mark.parametrize("framework", [None, "transformers"])
def test_advice_never_goes_in_a_circle(framework):
    leads_to = {settings: set() for settings in SETTINGS}
    for policy, nodes in SETTINGS:
        for finding in findings_under(policy, nodes, framework):
            assert finding.advice or finding.verdict in ("Safe", None), finding
            text = finding.advice or ""
            leads_to[policy, nodes] |= {(other, nodes) for other in re.findall(r"\b(?:Auto|InPlace|Restart)\b", text)}
            leads_to[policy, nodes] |= {(policy, other) for other in re.findall(r"--nodes[ =]([\w:]+)", text)}
    assert ("Auto", "1:3") in leads_to["InPlace", "1:3"]
    graphlib.TopologicalSorter(leads_to).prepare()  # raises at a circle, also at advice to do what is being done


def test_advice_only_ever_raises_a_number():
    texts = [text for name, text in vars(advice).items() if name.isupper()]
    verbs = {verb for text in texts for verb in re.findall(r"(\w+) `--(?:steps|timeout)`", text)}
    assert verbs == {"raise", "more"}
