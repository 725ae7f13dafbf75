"""What runs in each Ray Train worker: Co-ASL's loop, reporting to the launcher."""

from typing import Any

import ray
import ray.train.torch
import torch
import torch.distributed as dist

from raymiml.coasl.config import TrainingProgress
from raymiml.core.errors import InputError, RunError


def work(config: dict[str, Any]) -> None:
    """Start from the launcher's newest checkpoint, since this may be a restart."""
    # Here, so that the launcher and Ray Train's controller do not spend seconds importing timm.
    from raymiml.coasl import loop
    from raymiml.coasl.loaders import WorkerDevice

    launcher, n_cpus = config["launcher"], config["n_cpus"]
    device = ray.train.torch.get_device()
    on_gpu = device.type == "cuda"
    torch.set_num_threads(1 if on_gpu else n_cpus)
    torch.backends.cudnn.benchmark = True
    saved = ray.get(launcher.join.remote(dist.get_rank(), ray.util.get_current_placement_group()))

    def report(news: TrainingProgress) -> None:
        ray.get(launcher.post.remote(news))

    seat = WorkerDevice(device, n_loaders=n_cpus if on_gpu else 0)
    try:
        trained = loop.train(ray.get(config["lesson"][0]), seat, report, saved, save=True)
    except (InputError, RunError) as error:
        # A restart would only meet it again. The driver ends all workers when it hears of it.
        ray.get(launcher.post.remote(error))
        return
    if dist.get_rank() == 0:
        ray.get(launcher.post.remote(trained))
