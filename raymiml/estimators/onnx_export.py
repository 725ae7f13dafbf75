"""Export a Co-ASL model as an ONNX file. docs/deployment.md describes its input and outputs."""

import json
import logging
import shutil
import tempfile
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from raymiml.core.errors import InputError, MissingExtraError
from raymiml.core.process import silenced
from raymiml.core.version import VERSION
from raymiml.estimators.coasl_predictor import CoASLPredictor
from raymiml.estimators.fitted import FittedModel
from raymiml.storage.location import Location
from raymiml.storage.outputs import Output

log = logging.getLogger(__name__)

# Protobuf's limit, less some room for the graph.
_MAX_BYTES_IN_ONE_FILE = 2**31 - 2**26
_INPUT_NAMES = {"pictures": "pictures", "vectors": "vectors", "bags": "instances"}


def is_onnx_name(target: Location) -> bool:
    return target.name.lower().endswith(".onnx")


def export_onnx(model: FittedModel, target: Location) -> None:
    predictor, schema = model.predictor, model.schema
    if not isinstance(predictor, CoASLPredictor) or schema.kind not in _INPUT_NAMES:
        what = f"a model of {schema.kind}" if model.encoder else f'the method "{model.method}"'
        raise InputError(
            f"There is no ONNX export for {what}, only for Co-ASL on pictures, vectors or bags. "
            "Any model can be saved as .safetensors, and put behind HTTP with `raymiml serve`."
        )
    if "onnx" in model.encoder_config:
        raise InputError(
            "There is no ONNX export for a model whose encoder is an .onnx file. Put it behind "
            "HTTP with `raymiml serve`."
        )
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise MissingExtraError.of("Exporting", "onnx")
    import torch

    from raymiml.coasl.onnx_network import OnnxNetwork
    from raymiml.encoders.torch_network import TorchNetwork

    network = OnnxNetwork(
        [(weight, deepcopy(own.module)) for weight, own in predictor.blend.weighted()],
        deepcopy(model.encoder.module) if isinstance(model.encoder, TorchNetwork) else None,
        predictor.compressor,
        model.rule,
        schema.sample_kind,
        has_cells=bool(model.n_cells),
    )
    metadata = {"raymiml_version": VERSION, "label_names": json.dumps(schema.label_names)}
    if schema.sample_kind.is_file:
        size = model.encoder_config["image_size"]
        example = torch.zeros(2, size, size, 3, dtype=torch.uint8)
        metadata["image_size"] = str(size)
        metadata["pixel_range"] = json.dumps(model.encoder_config.get("pixel_range") or {})
    else:
        bag = [model.n_cells + 1] if model.n_cells else []
        example = torch.zeros(2, *bag, schema.n_features, dtype=network.feature_type)
        metadata["feature_names"] = json.dumps(schema.feature_names)
    # A user cannot act on the exporter's notes about its own workings.
    with silenced("torch.onnx"):
        program = torch.onnx.export(
            network,
            (example,),
            input_names=[_INPUT_NAMES[schema.kind]],
            output_names=["probabilities", "decisions"],
            dynamic_shapes=({0: "n"},),
            dynamo=True,
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        # These hold stack traces, with the paths of this machine.
        node.metadata_props.clear()
    program.model.metadata_props.update(metadata)
    values = (own.const_value for own in program.model.graph.initializers.values())
    if sum(own.nbytes for own in values if own is not None) <= _MAX_BYTES_IN_ONE_FILE:
        return target.write(program.model_proto.SerializeToString())
    _write_with_external_data(program, target)


def _write_with_external_data(program: Any, target: Location) -> None:
    """Write the weights to a second file, which the first names."""
    weights = Output.checked(target.parent / f"{target.name}.data", "export")
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder, target.name), external_data=True)
        for own in (weights, target):
            with Path(folder, own.name).open("rb") as source, own.writing() as sink:
                shutil.copyfileobj(source, sink)
    log.info("ONNX holds 2 GiB in a file, so the weights are in %s. Keep both together.", weights)
