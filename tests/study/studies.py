import yaml


def write_study(folder, data, arms):
    """A study of one seed and two steps."""
    settings = {"DATASETS.PATH": str(data), "SOLVER.MAX_ITER": 2, "DATASETS.TRAIN_FRACTION": 0.5}
    study = {"SEEDS": [3], "OUTPUT_DIR": str(folder), "SET": settings, "ARMS": arms}
    (folder / "study.yaml").write_text(yaml.safe_dump(study))
    return str(folder / "study.yaml")
