"""Train a regularised detector with Detectron2's DefaultTrainer, and score it with its COCOEvaluator.

python examples/with_default_trainer.py output/default_trainer [KEY VALUE ...]
"""

import sys
from pathlib import Path

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer
from detectron2.evaluation import COCOEvaluator
from detectron2.utils.file_io import PathManager

from contreg_d2.config import add_contreg_config
from contreg_d2.data.dataset.synthetic import write_surface_dataset

CONFIGS = Path(__file__).parents[1] / "configs"


class Trainer(DefaultTrainer):
    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> COCOEvaluator:
        return COCOEvaluator(dataset_name, output_dir=cfg.OUTPUT_DIR)

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: torch.nn.Module) -> torch.optim.Optimizer:
        # The shipped rates are for AdamW, and Detectron2's own optimiser is SGD.
        return torch.optim.AdamW(model.parameters(), cfg.SOLVER.BASE_LR, weight_decay=cfg.SOLVER.WEIGHT_DECAY)


def main(output: Path, overrides: list[str]) -> None:
    PathManager.set_logging(False)  # its telemetry prints a harmless traceback
    data = output / "data"
    write_surface_dataset(data, counts=(240, 30, 0))
    for split in ("train", "val"):
        register_coco_instances(f"surface_{split}", {}, data / f"annotations/instances_{split}.json", data)

    cfg = get_cfg()
    add_contreg_config(cfg)
    cfg.merge_from_file(str(CONFIGS / "quick/diff.yaml"))
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = ("surface_train",), ("surface_val",)
    cfg.OUTPUT_DIR = str(output)
    # `contreg train` takes these from the data and the machine. A run's config.yaml has them all.
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    cfg.MODEL.NUM_CLASSES, cfg.SOLVER.MAX_ITER, cfg.DATALOADER.NUM_WORKERS = 3, 360, 0
    cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MIN_SIZE_TEST = (cfg.INPUT.SIZE,), cfg.INPUT.SIZE
    cfg.merge_from_list(overrides)

    trainer = Trainer(cfg)
    trainer.resume_or_load(resume=False)
    trainer.train()  # it scores DATASETS.TEST at the end


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
