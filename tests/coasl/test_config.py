import json
from dataclasses import asdict

import pytest

from raymiml.coasl.config import Architecture

STORED = '{"name": "resnet18", "image_size": 64, "mean": [0.4], "std": [0.2], "n_features": 512}'
BACKBONE = json.loads(STORED)


@pytest.mark.parametrize(("backbone", "stored_backbone"), [(None, "null"), (BACKBONE, STORED)])
def test_each_field_is_stored_under_its_released_key(backbone, stored_backbone):
    sizes = {"n_peers": 2, "n_features": 3, "n_labels": 4, "hidden_size": 5}
    architecture = Architecture(**sizes, dropout=0.5, backbone=backbone, takes_bags=True)
    stored = (
        '{"n_peers": 2, "n_features": 3, "n_labels": 4, "hidden_size": 5, "dropout": 0.5, '
        f'"backbone": {stored_backbone}, "takes_bags": true}}'
    )
    assert asdict(architecture) == json.loads(stored) | {"n_cells": 0}
    assert Architecture(**json.loads(stored)) == architecture
