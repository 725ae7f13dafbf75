"""Export a Co-ASL model as one ONNX file. docs/deployment.md describes its input and outputs."""

import json
from copy import deepcopy
from importlib.util import find_spec

from raymiml.core.errors import InputError, MissingExtraError
from raymiml.core.silence import silenced
from raymiml.core.version import VERSION
from raymiml.estimators.coasl_predictor import CoASLPredictor
from raymiml.estimators.fitted import FittedModel
from raymiml.storage.location import Location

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
    )
    metadata = {"raymiml_version": VERSION, "label_names": json.dumps(schema.label_names)}
    if schema.sample_kind.is_file:
        size = model.parameters["image_size"]
        example, metadata["image_size"] = (
            torch.zeros(2, size, size, 3, dtype=torch.uint8),
            str(size),
        )
        metadata["pixel_range"] = json.dumps(model.encoder_config.get("pixel_range") or {})
    else:
        example = torch.zeros(2, schema.n_features, dtype=network.feature_type)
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
    target.write(program.model_proto.SerializeToString())
