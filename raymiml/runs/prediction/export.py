"""`raymiml export`: write a saved model as ONNX."""

from raymiml.cluster.connection import refuse_temporary
from raymiml.core.errors import InputError
from raymiml.core.progress import stage
from raymiml.estimators.onnx_export import export_onnx, is_onnx_name
from raymiml.runs.prediction.predict import open_model
from raymiml.storage.location import Location
from raymiml.storage.outputs import Output


def export_model(model_path: str, output: str, threshold: str | None) -> None:
    if not is_onnx_name(target := Location.of(output)):
        raise InputError(f"{target}: the export is an ONNX file. Give a name that ends in .onnx.")
    refuse_temporary(target)
    target = Output.checked(target, "export")
    model = open_model(model_path, threshold)
    with stage("Exporting"):
        export_onnx(model, target)
