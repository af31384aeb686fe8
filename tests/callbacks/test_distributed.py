import subprocess
import sys
from functools import cache

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy

from lightning_ensemble import Ensemble
from lightning_ensemble.adapters.runtime import check_strategy
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from tests.callbacks.distributed_job import (
    run_cache_variants,
    run_frozen_model,
    run_image_model,
    run_multilabel,
    run_trained_model,
)
from tests.distributed_helpers import make_job_environment
from tests.helpers import make_mlp, make_trainer
from tests.marks import mark_slow


def launch_job(strategy_name, directory):
    environment = make_job_environment()
    jobs = []
    for node in range(2 if strategy_name == "two_nodes" else 1):
        # A separate directory per node simulates nodes without a shared file system.
        (node_directory := directory / f"node-{node}").mkdir()
        command = [sys.executable, "-m", "tests.callbacks.distributed_job", strategy_name]
        jobs.append(subprocess.Popen(command, cwd=node_directory, env=environment | {"NODE_RANK": str(node)}))
    try:
        assert [job.wait(600) for job in jobs] == [0] * len(jobs)
    finally:
        for job in jobs:
            job.kill()
    return [torch.load(path) for path in sorted(directory.glob(f"node-*/{strategy_name}-*.pt"))]


@cache
def run_single_process(scenario, *arguments):
    """Return the seeded single-process results, with which every strategy is compared."""
    return scenario("auto", *arguments)


@pytest.mark.parametrize(
    "strategy_name", ["ddp", *mark_slow("ddp_spawn", "ddp_notebook", "two_nodes", "fsdp", "model_parallel")]
)
def test_two_ranks_match_a_single_process(strategy_name, tmp_path):
    rank_results = launch_job(strategy_name, tmp_path)
    assert len(rank_results) == (1 if strategy_name in ("ddp_spawn", "ddp_notebook") else 2)
    expected = {"odd": run_single_process(run_frozen_model, 101)}
    if strategy_name != "ddp_spawn":
        expected["trained"], expected["one batch"] = (
            run_single_process(run_trained_model),
            run_single_process(run_frozen_model, 19),
        )
    if strategy_name == "ddp":
        expected["other caches"], expected["tags"] = run_cache_variants("auto"), run_multilabel("auto")
    if strategy_name in ("ddp", "fsdp", "model_parallel"):
        expected["pictures"] = run_single_process(run_image_model)
    for results in rank_results:
        assert ("rounds" in results) == (strategy_name not in ("fsdp", "model_parallel"))
        for case in expected:
            torch.testing.assert_close(results[case], expected[case], atol=2e-3, rtol=1e-3)
        for rank_result, rank_zero_result in zip(
            results.get("rounds", ()), rank_results[0].get("rounds", ()), strict=True
        ):
            torch.testing.assert_close(rank_result["weights"], rank_zero_result["weights"], atol=0, rtol=0)
            assert rank_result["rounds"] == 2 and rank_result["accuracies"][0] == pytest.approx(
                rank_result["accuracies"][1]
            )
        if strategy_name == "ddp":
            assert results["empty shard"][0] == pytest.approx(results["empty shard"][1], abs=1e-5)
        if strategy_name in ("ddp", "fsdp", "model_parallel"):
            (final, final_expected), (best, best_expected) = results["serving"]["losses"]
            assert (final, best) == pytest.approx((final_expected, best_expected), abs=1e-5) and final != best
            weights = results["serving"]["class weights"]
            assert (weights / weights[0]).tolist() == pytest.approx([1, 2, 4], rel=1e-3)
        if strategy_name in ("ddp", "fsdp"):
            assert "the last sample is unreadable" in results["failure"]


@pytest.mark.slow
def test_a_failure_in_any_stage_on_either_rank_changes_no_weight(tmp_path):
    assert launch_job("injected_failures", tmp_path) == [[], []]


def test_unsupported_strategies_raise():
    unknown = type("Unknown", (Strategy,), dict.fromkeys(Strategy.__abstractmethods__))()
    with pytest.raises(UnsupportedSetupError, match="Unknown is not supported"):
        check_strategy(type("Trainer", (), {"strategy": unknown}))
    ensemble = Ensemble(make_mlp, 2)
    ensemble.trainer = make_trainer(strategy=ModelParallelStrategy(), devices=1)
    with pytest.raises(UnsupportedSetupError, match="cannot be sharded"):
        ensemble.setup("fit")
