"""The manual's table of the Rust originals' methods: it is whole, and each row runs."""

import re

import torch
from profiler_files import steps_of, write_trace
from training_runs import trainer_run

import tfdebug
from tfdebug.analyzers.core.catalogue import RULES_BY_COMMAND

from support import FIXTURES, ROOT, decoder, normal, save

ORIGINALS = {
    "WeightAnalyzer": "detect_gradient_explosion analyze_weight_distribution compute_l2_norm",
    "TrainingDynamicsAnalyzer": "new record_metrics analyze generate_report clear get_training_summary",
    "OptimizerAnalyzer": "new analyze_step generate_report get_gradient_flow_data",
    "GradientFlowVisualizer": """new with_settings settings set_settings nodes edges flow_analysis analyze_flow clear
        get_health_summary""",
    "DebugSession": """enable_regression_detection enable_streaming new id config tensor_inspector gradient_debugger
        model_diagnostics hooks profiler memory_profiler interactive_debugger anomaly_detector
        computation_graph_analyzer architecture_analyzer behavior_analyzer training_dynamics_analyzer
        differential_debugger interpretability_analyzer health_checker transformer_debugger advanced_ml_debugger
        ai_code_analyzer distributed_debugger environmental_monitor start stop export generate_snapshot debug_tensor
        debug_gradients""",
}
RETURN_NOTHING = {"analyze_step", "set_settings", "clear", "record_metrics", "start", "enable_streaming", "export"}
RETURN_NOTHING |= {"debug_gradients", "anomaly_detector"}
ROWS = re.findall(r"^\| `(\w+)::(\w+)` \| `(.+)` \|$", (ROOT / "docs/rust-originals.md").read_text(), re.MULTILINE)


def test_every_method_has_one_row_under_its_own_name():
    listed = sorted((owner, method) for owner, method, _ in ROWS)
    assert listed == sorted((owner, method) for owner, methods in ORIGINALS.items() for method in methods.split())
    for owner, method, code in ROWS:
        assert (f"{owner}(" if method == "new" else f".{method}") in code


def test_every_row_runs_and_every_command_reaches_the_session(tmp_path):
    model = torch.nn.Linear(4, 2)
    model(torch.ones(3, 4)).sum().backward()
    names = {name: getattr(tfdebug, name) for name in tfdebug.__all__} | {
        "tensor": normal(40, 30),
        "weights": decoder(),
        "other_weights": decoder(seed=1),
        "gradients": decoder(seed=2),
        "model": model,
        "run": trainer_run(tmp_path / "run"),
        "onnx_model": FIXTURES / "onnx/model.onnx",
        "trace": write_trace(tmp_path / "trace.json", steps_of(100, 110, 120)),
        "script": FIXTURES / "lint/train.py",
        "rank_saves": [save(tmp_path / f"rank_{rank}.safetensors", decoder()) for rank in range(2)],
    }
    for _, method, code in ROWS:
        exec(f"result = {code}", names)
        assert method in RETURN_NOTHING or names["result"], code
    commands = {report.command for report in tfdebug.load_report("session.json").reports}
    not_in_the_original = {"optimizer", "fix", "export", "every command"}
    assert commands == RULES_BY_COMMAND.keys() - not_in_the_original
