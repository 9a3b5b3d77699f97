from dataclasses import replace

import torch

from contreg_d2.runs.checkpoint import load_checkpoint, save_checkpoint


class OnAnotherDevice(torch.Tensor):
    """Stands in for a CUDA tensor: a plain `torch.load` refuses it, and `cpu` makes it an ordinary one."""

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_every_tensor_is_stored_on_the_cpu(finished_run, tmp_path):
    away = torch.ones(2).as_subclass(OnAnotherDevice)
    checkpoint = load_checkpoint(finished_run / "model_best.pth")
    training = {"optimizer": {"state": {0: [away, (away,)]}}}
    save_checkpoint(replace(checkpoint, detector={"w": away}, training=training), tmp_path / "a.pth")
    content = torch.load(tmp_path / "a.pth", weights_only=True)
    assert content["model"]["w"].tolist() == content["training"]["optimizer"]["state"][0][1][0].tolist()
    assert training["optimizer"]["state"][0][0] is away


def test_a_run_stores_the_summary_of_its_training_images(finished_run):
    frames = load_checkpoint(finished_run / "model_best.pth").frames
    assert (frames.images, frames.shortest_side) == (16, 64)
