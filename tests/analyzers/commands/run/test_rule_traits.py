import ast
import re
from collections import Counter

import numpy as np
import pytest
from msgspec import structs
from training_logs import falling
from training_runs import from_step, healthy_rows, states, trainer_run

import tfdebug
from tfdebug.analyzers.commands.dynamics import analyze as dynamics
from tfdebug.analyzers.commands.dynamics import rules as dynamics_rules
from tfdebug.analyzers.commands.run import rule_traits
from tfdebug.analyzers.core.catalogue import RULES_BY_COMMAND, rule_names
from tfdebug.analyzers.core.report import Facts
from tfdebug.analyzers.core.rule import Hit, RunTraits, Stage, rule

from support import ROOT

RUN = ROOT / "analyzers/commands/run"
SOURCES = [*sorted(RUN.rglob("*.py")), ROOT / "cli/commands/run.py", ROOT / "cli/views/run.py"]
JOINED_RULES = {each for command in rule_traits.JOINED_COMMANDS for each in RULES_BY_COMMAND[command]}


@pytest.fixture
def add_rule(monkeypatch):
    """Gives `dynamics` a rule that fires at one step."""

    def add(name, step, in_run, severity="error", facts=None):
        def check(history):
            yield Hit(message=f"{name}.", advice="Mend it.", step=step, facts=facts or Facts())

        check.__name__ = name
        rules = (*dynamics_rules.RULES, rule(severity, in_run=in_run)(check))
        monkeypatch.setattr(dynamics_rules, "RULES", rules)
        monkeypatch.setattr(dynamics, "RULES", rules)
        rule_traits.traits_of.cache_clear()

    yield add
    rule_traits.traits_of.cache_clear()


def chain(report):
    return [(finding.rule, finding.follows) for finding in report.findings if finding.severity != "info"]


def test_a_new_failure_follows_its_cause_and_moves_the_resume_point(tmp_path, add_rule):
    add_rule("left_behind", 390, RunTraits(stage=Stage.CONSEQUENCE))
    add_rule("collapsed", 255, RunTraits(stage=Stage.FAILURE, headline="the reward collapsed{at_step}"))
    rows = healthy_rows(learning_rate=from_step(250, np.full(400, 1e-3), 0.5))
    report = tfdebug.run(trainer_run(tmp_path, rows))
    assert chain(report) == [
        ("lr-discontinuity", None),
        ("collapsed", "lr-discontinuity"),
        ("left-behind", "lr-discontinuity"),
    ]
    assert (report.summary.first_fault_step, states(report)) == (255, ["good", "good", "after-fault", "after-fault"])
    assert report.summary.headline == (
        "The learning rate left its schedule at step 250. Then the reward collapsed at step 255. "
        "Resume from checkpoint-200."
    )


@pytest.mark.parametrize("facts", [Facts(lasts=False), Facts(in_evaluation=True)])
def test_a_new_failure_that_passes_or_is_in_evaluation_spoils_no_checkpoint(tmp_path, add_rule, facts):
    add_rule("collapsed", 255, RunTraits(stage=Stage.FAILURE), facts=facts)
    assert tfdebug.run(trainer_run(tmp_path)).last_good_checkpoint == "checkpoint-400"


def test_a_new_cause_is_blamed_for_a_divergence(tmp_path, add_rule):
    add_rule("repeated", 248, RunTraits(stage=Stage.CAUSE, is_undone_by_rollback=True), "warning")
    report = tfdebug.run(trainer_run(tmp_path, healthy_rows(loss=from_step(251, falling(), 40))))
    assert chain(report) == [("repeated", None), ("divergence", "repeated")]
    assert report.findings[0].advice == "Mend it. The last good checkpoint before step 248 is checkpoint-200."


def test_a_new_rule_follows_what_it_names(tmp_path, add_rule):
    add_rule("idle", 300, RunTraits(follows={Stage.BLOCKER: "any time after"}))
    rows = healthy_rows(learning_rate=from_step(190, np.full(400, 1e-3), 0))
    assert chain(tfdebug.run(trainer_run(tmp_path, rows))) == [("lr-zero", None), ("idle", "lr-zero")]


def test_a_fault_in_several_checkpoints_is_one_finding_whose_facts_survive_the_cache(tmp_path):
    def zeroed(step, weights):
        name = "model.layers.1.mlp.up_proj.weight"
        return weights | {name: 0 * weights[name]} if step > 100 else weights

    run = trainer_run(tmp_path, change=zeroed)
    report = tfdebug.run(run)
    (finding,) = (each for each in report.findings if each.rule == "zero-tensor")
    assert finding.message.endswith(" Also in checkpoint-300 and later.")
    assert finding.facts == Facts(checkpoints=["checkpoint-200", "checkpoint-300", "checkpoint-400"])
    assert tfdebug.run(run) == report


def test_the_facts_keep_their_released_keys():
    released = (
        "metric lasts in_evaluation diverged_at steps nan inf median_cosine first_name first_kind blocks checkpoints"
    )
    assert set(released.split()) <= set(Facts.__struct_fields__)


def test_traits_and_constants_name_real_rules():
    named = {cause for each in JOINED_RULES for cause in each.in_run.follows if isinstance(cause, str)}
    named |= {value for name, value in vars(rule_traits).items() if name.isupper() and isinstance(value, str)}
    assert named <= {each.name for each in JOINED_RULES}


def test_rules_of_one_name_set_each_trait_once():
    defaults = structs.asdict(RunTraits())
    counts = Counter(
        (each.name, key)
        for each in JOINED_RULES
        for key, value in structs.asdict(each.in_run).items()
        if value != defaults[key]
    )
    assert [key for key, count in counts.items() if count > 1] == []


def test_headlines_use_only_the_known_placeholders():
    used = {name for each in JOINED_RULES for name in re.findall(r"{(.*?)}", each.in_run.headline or "")}
    assert used <= {"at_step", "checkpoints", "are"}


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_run_spells_no_rule_name_and_reads_no_evidence(path):
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    assert [node.lineno for node in nodes if isinstance(node, ast.Attribute) and node.attr == "evidence"] == []
    declarations = [each for node in nodes if isinstance(node, ast.FunctionDef) for each in node.decorator_list]
    declared = {node for each in declarations for node in ast.walk(each)}
    names = set(rule_names())
    spelt = [
        node.value for node in nodes if isinstance(node, ast.Constant) and node.value in names and node not in declared
    ]
    if path == RUN / "rule_traits.py":
        assert len(spelt) == len(set(spelt))
    elif path in (RUN / "report.py", RUN / "resumability.py"):
        assert spelt == ["non-finite"]  # a checkpoint's state
    elif path == RUN / "ending/report.py":
        assert set(spelt) == {"crashed", "unfinished"}  # a job's status
    else:
        assert spelt == []
