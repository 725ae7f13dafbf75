"""Backbones and their outputs for picture files, outside Co-ASL's training loop.

Backbones and frozen features are taken from `context.precomputed` where a sweep has put them.
"""

import numpy as np

from raymiml.cluster.connection import is_connected
from raymiml.coasl.inference import InferenceNetwork, picture_outputs
from raymiml.core.executor import SerialExecutor
from raymiml.core.progress import stage
from raymiml.data.dataset import LabeledData, kind_of, require_loadable
from raymiml.encoders.backbones import open_backbone
from raymiml.encoders.feature_cache import cached_features
from raymiml.estimators.context import FitContext
from raymiml.estimators.settings import Settings


def backbone_key(settings: Settings) -> tuple[str, int, bool | str]:
    return settings["backbone"], settings["image_size"], settings["pretrained"]


def load_backbone(settings: Settings, seed: int, context: FitContext) -> InferenceNetwork:
    """Open the backbone that the settings name, with its first weights."""
    key = backbone_key(settings)
    return context.precomputed.get(key) or InferenceNetwork(*open_backbone(*key, seed))


def precomputed_features(
    backbone: InferenceNetwork, data: LabeledData, context: FitContext
) -> np.ndarray | None:
    known = context.precomputed.get("features", [])
    return next((X for net, paths, X in known if net is backbone and paths == data.X), None)


def frozen_features(
    backbone: InferenceNetwork, data: LabeledData, context: FitContext
) -> np.ndarray:
    """Compute a frozen backbone's (n, n_features) features, through the cache on disk."""
    if (X := precomputed_features(backbone, data, context)) is not None:
        return X
    assert backbone.backbone
    digests = context.digests if context.has_checked(data.X) else require_loadable([data])
    return cached_features(
        backbone.backbone,
        backbone.weights,
        kind_of(data).for_workers(data.X),
        [digests[path] for path in data.X],
        lambda paths: network_outputs(backbone, paths, "Frozen features", context),
    )


def features_to_score(
    backbone: InferenceNetwork, data: LabeledData, context: FitContext
) -> np.ndarray:
    """Compute features through the cache if the pictures were checked, as scored ones are.

    Plain predictions would only fill it.
    """
    if precomputed_features(backbone, data, context) is not None or context.has_checked(data.X):
        return frozen_features(backbone, data, context)
    return network_outputs(backbone, kind_of(data).for_workers(data.X), "Predicting", context)


def network_outputs(
    network: InferenceNetwork, paths: list[str], stage_name: str, context: FitContext
) -> np.ndarray:
    """Run a network on pictures, in this process or on Ray, on GPUs if there are any."""
    with stage(stage_name, total=len(paths)) as progress:
        if context.resources is None or not is_connected():
            network = network.placed(context.may_use_gpu)
            return picture_outputs(network, paths, SerialExecutor(), progress)
        from raymiml.cluster.capacity import with_gpu

        resources = with_gpu(context.resources)
        network = network.placed(resources.gpus_per_worker > 0)
        return picture_outputs(network, paths, FitContext(resources).torch_executor, progress)
