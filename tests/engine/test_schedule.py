import pytest
import torch

from contreg_d2.config import load_config
from contreg_d2.engine.optimizer import WeightAverage, build_optimizer
from contreg_d2.engine.schedule import Schedule
from tests.modeling.shipped import small_model
from tests.tiny import pairs


def schedule_of(settings):
    """For 80 images in batches of 8."""
    return Schedule.from_config(load_config("detr/r50_baseline.yaml", pairs(settings)), 80, 10)


def test_epochs_become_iterations():
    epochs = {"EPOCHS": 30, "WARMUP_EPOCHS": 1.5, "STEP_EPOCHS": [20], "PATIENCE_EPOCHS": 4}
    found = schedule_of({f"SOLVER.{key}": value for key, value in epochs.items()} | {"TEST.EVAL_EPOCHS": 2})
    assert (found.length, found.warmup, found.drops) == (300, 15, [200])
    assert (found.patience, found.validation_period) == (40, 20)
    assert schedule_of({"SOLVER.EPOCHS": 3, "SOLVER.MIN_ITER": 50}).length == 50
    assert schedule_of({"SOLVER.MAX_ITER": 7, "SOLVER.MIN_ITER": 50}).length == 7


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("WarmupCosineLR", lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 100, eta_min=0.01)),
        ("WarmupLinearLR", lambda o: torch.optim.lr_scheduler.LinearLR(o, 1, 0.01, 100)),
        ("WarmupMultiStepLR", lambda o: torch.optim.lr_scheduler.MultiStepLR(o, [60, 80])),
    ],
)
def test_rates_are_pytorchs_times_a_warm_up(name, reference):
    settings = {"LR_SCHEDULER_NAME": name, "STEPS": [60, 80], "WARMUP_ITERS": 10, "WARMUP_FACTOR": 0}
    schedule = schedule_of({f"SOLVER.{key}": value for key, value in settings.items()})
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = reference(optimizer)
    for step in range(100):
        assert schedule.rate_factor(step) == pytest.approx(theirs.get_last_lr()[0] * min(1, step / 10))
        optimizer.step(), theirs.step()


def test_the_backbone_has_its_own_rate_and_biases_do_not_decay():
    model = small_model("dense", "mc")
    cfg = load_config("dense/r18_mc.yaml", ["SOLVER.OPTIMIZER", "adamw", "SOLVER.BACKBONE_LR_FACTOR", 0.5])
    groups = build_optimizer(cfg, model).param_groups
    given = {
        p.data_ptr(): (group["base_lr"], group["weight_decay"]) for group in groups for p in group["params"]
    }
    for name, parameter in model.named_parameters():
        expected = (0.001 if "backbone" in name else 0.002, 0.05 if parameter.dim() > 1 else 0)
        assert given[parameter.data_ptr()] == expected


def test_adamw_takes_the_steps_of_pytorchs_plain_one():
    plain = ["SOLVER.OPTIMIZER", "adamw", "SOLVER.BACKBONE_LR_FACTOR", 1, "SOLVER.WEIGHT_DECAY_NORM", 0.05]
    cfg = load_config("dense/r18_mc.yaml", plain)
    ours, theirs = small_model("dense", "mc"), small_model("dense", "mc")
    optimizers = [
        build_optimizer(cfg, ours),
        torch.optim.AdamW(theirs.parameters(), 0.002, weight_decay=0.05),
    ]
    for step in range(3):
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            torch.manual_seed(step)
            optimizer.zero_grad()
            # The first parameters get a gradient only once.
            used = list(model.parameters())[3 * bool(step) :]
            sum((p * torch.randn(p.shape)).sum() for p in used).backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_the_average_follows_weights_and_statistics():
    norm = torch.nn.BatchNorm1d(1)
    average = WeightAverage(norm, decay=0.9)
    norm.weight.data += 1
    norm.running_mean += 2
    average.update(iteration=1000)
    assert (average.detector.weight.item(), average.detector.running_mean.item()) == pytest.approx((1.1, 0.2))
