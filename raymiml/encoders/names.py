"""What an encoder's name says by itself, and what "auto" stands for. This imports no torch."""

from typing import Any

FROZEN_BACKBONE, FINE_TUNED_BACKBONE = "facebook/dinov2-small", "resnet50"


def is_onnx(name: str) -> bool:
    return name.partition("?")[0].lower().endswith(".onnx")


def picture_network(settings: dict[str, Any]) -> str:
    """Name the encoder of pictures. Random weights, or those of a file, are a timm network's."""
    usual = FROZEN_BACKBONE if settings["pretrained"] is True else FINE_TUNED_BACKBONE
    return str(usual if settings["encoder"] == "auto" else settings["encoder"])
