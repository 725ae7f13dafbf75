"""A user's `.onnx` file as a torch module, whose state is the file's content."""

import posixpath
import tempfile
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raymiml.core.errors import InputError, MissingExtraError, listing, refusing
from raymiml.core.executor import batch_slices
from raymiml.core.limits import require_within
from raymiml.storage.location import Location
from raymiml.storage.model_file import Arrays

_OUTPUT_NAMES = ("embedding", "embeddings")
_FOLDER_OF_WEIGHTS = "session.model_external_initializers_file_folder_path"
_ONLY_FATAL_ERRORS, _MAX_BATCH_SIZE = 4, 256


def _from_extra(package: str) -> Any:
    try:
        return import_module(package)
    except ImportError:
        raise MissingExtraError.of("An .onnx encoder", "onnx") from None


def read_onnx(name: str) -> tuple[dict[str, Any], Arrays, list[int | None]]:
    """Read a file with one input, and an output that is the embedding.

    Returns its description, its content as weights, and its input's shape with None for any size.
    """
    onnx, file = _from_extra("onnx"), Location.of(name)
    content = file.read_bytes()
    with refusing(f"{file}: this is no whole ONNX model within 2 GiB"):
        model = onnx.load_model_from_string(content)
        if file.is_local:
            onnx.load_external_data_for_model(model, posixpath.dirname(file.path))
        content = model.SerializeToString()
    session = _new_session(content, file)
    inputs, outputs = session.get_inputs(), session.get_outputs()
    if len(inputs) != 1 or inputs[0].type != "tensor(float)":
        raise InputError(f"{file}: an encoder has one float32 input. This has {_listed(inputs)}.")
    named = [own for own in outputs if own.name.lower() in _OUTPUT_NAMES]
    if len(found := named or outputs) != 1:
        raise InputError(
            f'{file}: it is unclear which output is the embedding. Call one of these "embedding": '
            f"{_listed(outputs)}."
        )
    shape = [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape]
    description = {"input": inputs[0].name, "output": found[0].name, "batch_size": shape[0]}
    return description, {"_extra_state": np.frombuffer(content, np.uint8)}, shape


def _listed(arguments: list[Any]) -> str:
    return listing((f'"{own.name}", {own.type} of {own.shape}' for own in arguments), 20)


def has_gpu_runtime() -> bool:
    """Tell whether onnxruntime is the build that can use a GPU."""
    return "CUDAExecutionProvider" in _from_extra("onnxruntime").get_available_providers()


def _new_session(content: bytes, source: object, device: str = "cpu") -> Any:
    onnxruntime = _from_extra("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = _ONLY_FATAL_ERRORS
    is_on_gpu = device == "cuda" and has_gpu_runtime()
    providers = ["CUDAExecutionProvider"] * is_on_gpu + ["CPUExecutionProvider"]
    # A graph may name files that hold its weights. In an empty folder it finds none.
    with tempfile.TemporaryDirectory() as empty:
        options.add_session_config_entry(_FOLDER_OF_WEIGHTS, empty)
        with refusing(f"{source}: onnxruntime cannot run this model"):
            return onnxruntime.InferenceSession(content, options, providers)


class OnnxModule(nn.Module):
    """Maps a batch to its (n, n_features) embeddings, by the description of `read_onnx`."""

    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__()
        size = description["batch_size"] or 0
        require_within(size, _MAX_BATCH_SIZE, "samples in a fixed batch", "The .onnx encoder")
        self._description = description
        self._session: Any = None

    def get_extra_state(self) -> Tensor:
        return self._content

    def set_extra_state(self, state: Tensor) -> None:
        self._content = state

    def forward(self, inputs: Tensor) -> Tensor:
        if self._session is None:
            content = self._content.numpy().tobytes()
            self._session = _new_session(content, "The encoder", inputs.device.type)
        batch = inputs.float().contiguous().cpu().numpy()
        size = self._description["batch_size"] or len(batch)
        # A file with a fixed batch size gets its last batch filled up.
        parts = (batch[rows] for rows in batch_slices(len(batch), size))
        outputs = [self._run(np.resize(part, (size, *batch.shape[1:]))) for part in parts]
        return torch.from_numpy(np.concatenate(outputs)[: len(batch)])

    def _run(self, batch: np.ndarray) -> np.ndarray:
        name = self._description["output"]
        with refusing(f"The .onnx encoder cannot take {batch.shape}"):
            [output] = self._session.run([name], {self._description["input"]: batch})
        shape = np.shape(output)
        if len(shape) < 2 or shape[0] != len(batch) or sum(n > 1 for n in shape[1:]) > 1:
            raise InputError(
                f'The .onnx encoder\'s output "{name}" has the shape {shape} for a batch of '
                f"{len(batch)}. An embedding is one vector for each."
            )
        return np.asarray(output.reshape(len(batch), -1), dtype=np.float32)
