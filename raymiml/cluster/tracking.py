"""Ray's integrations with experiment trackers."""

from ray.air.integrations.mlflow import setup_mlflow
from ray.air.integrations.wandb import setup_wandb

__all__ = ["setup_mlflow", "setup_wandb"]
