"""A user's `.onnx` file as a torch module, whose state is the file's content."""

import posixpath
import tempfile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raymiml.core.errors import InputError, MissingExtraError
from raymiml.core.executor import batch_slices
from raymiml.core.limits import require_within
from raymiml.core.messages import listing
from raymiml.storage.location import Location
from raymiml.storage.model_file import Arrays

_OUTPUT_NAMES = ("embedding", "embeddings")
_ONLY_FATAL_ERRORS, _MAX_BATCH_SIZE = 4, 256


class OnnxFile(NamedTuple):
    """What an encoder keeps of a file, and its input's shape, in which an open size is None."""

    description: dict[str, Any]
    weights: Arrays
    input_shape: list[int | None]


def read_onnx(name: str) -> OnnxFile:
    """Read a file with one input, and an output that is the embedding."""
    try:
        import onnx
    except ImportError:
        raise MissingExtraError.of("An .onnx encoder", "onnx") from None
    file = Location.of(name)
    content = file.read_bytes()
    try:
        model = onnx.load_model_from_string(content)
        if file.is_local:
            onnx.load_external_data_for_model(model, posixpath.dirname(file.path))
        content = model.SerializeToString()
    except Exception as error:  # protobuf and onnx each have their own kinds.
        cause = str(error).partition("\n")[0][:200]
        raise InputError(f"{file}: this is no whole ONNX model within 2 GiB ({cause}).") from error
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
    return OnnxFile(description, {"_extra_state": np.frombuffer(content, np.uint8)}, shape)


def _listed(arguments: list[Any]) -> str:
    return listing((f'"{own.name}", {own.type} of {own.shape}' for own in arguments), 20)


def _onnxruntime() -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise MissingExtraError.of("An .onnx encoder", "onnx") from None
    return onnxruntime


def has_gpu_runtime() -> bool:
    """Tell whether onnxruntime is the build that can use a GPU."""
    return "CUDAExecutionProvider" in _onnxruntime().get_available_providers()


def _new_session(content: bytes, source: object, device: str = "cpu") -> Any:
    onnxruntime = _onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = _ONLY_FATAL_ERRORS
    is_on_gpu = device == "cuda" and has_gpu_runtime()
    providers = ["CUDAExecutionProvider"] * is_on_gpu + ["CPUExecutionProvider"]
    # A graph may name files that hold its weights. In an empty folder it finds none.
    with tempfile.TemporaryDirectory() as empty:
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", empty
        )
        try:
            return onnxruntime.InferenceSession(content, options, providers)
        except Exception as error:  # Its errors share no class.
            cause = str(error).partition("\n")[0][:300]
            raise InputError(f"{source}: onnxruntime cannot run this model ({cause}).") from error


class OnnxModule(nn.Module):
    """Maps a batch to its (n, n_features) embeddings, by an `OnnxFile`'s description."""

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
        try:
            [output] = self._session.run([name], {self._description["input"]: batch})
        except Exception as error:  # Its errors share no class.
            cause = str(error).partition("\n")[0][:300]
            raise InputError(f"The .onnx encoder cannot take {batch.shape} ({cause}).") from error
        if (
            np.ndim(output) < 2
            or len(output) != len(batch)
            or sum(n > 1 for n in output.shape[1:]) > 1
        ):
            raise InputError(
                f'The .onnx encoder\'s output "{name}" has the shape {np.shape(output)} for a '
                f"batch of {len(batch)}. An embedding is one vector for each."
            )
        return np.asarray(output.reshape(len(batch), -1), dtype=np.float32)
