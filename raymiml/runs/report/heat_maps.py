"""Show where in a picture or on a slide a label scores highest."""

import io
import math

import numpy as np
from PIL import Image, ImageFilter
from scipy.special import expit

from raymiml.data.dataset import LabeledData, kind_of, loaded
from raymiml.data.targets import Targets
from raymiml.estimators.evaluation import Evaluation
from raymiml.estimators.fitted import FittedModel
from raymiml.runs.prediction.places import instance_boxes
from raymiml.runs.report import plots
from raymiml.runs.report.page import EmbeddedMedia, Section, ThumbnailCard

_N_PICTURES, _LABELS_PER_PICTURE = 8, 2
_N_SLIDES, _MAX_GRID_SIDE = 6, 400
_PICTURE_SIDE, _PICTURE_BYTES = 320, 30_000
# The veil over a cell that scores lowest. It leaves the best cells as they are, to be judged.
_VEIL, _OPACITY, _VEIL_SIDE = (8, 20, 60), 0.5, 160
_OUTLINE, _OUTLINED_SHARE, _MAX_OUTLINED = (255, 220, 0, 255), 0.6, 6
_OUTCOMES = {1: "given", 0: "not given"}


def heat_map(scores: np.ndarray, label: str, picture: EmbeddedMedia) -> EmbeddedMedia:
    """Draw the cells' scores as a small veil in the picture's shape. A page lays it over that."""
    side = math.isqrt(len(scores))
    # The root also shows the cells that count for less than the best.
    shares = np.sqrt((scores - scores.min()) / (np.ptp(scores) or 1)).reshape(side, side)
    size = np.array(Image.open(io.BytesIO(picture.content)).size)
    width, height = np.maximum(1, np.round(_VEIL_SIDE * size / size.max())).astype(int).tolist()
    opacity = Image.fromarray((255 * _OPACITY * (1 - shares)).astype(np.uint8))
    veil = Image.new("RGB", (width, height), _VEIL)
    veil.putalpha(opacity.resize(veil.size, Image.Resampling.BILINEAR))
    least = max(_OUTLINED_SHARE, np.sort(shares, axis=None)[-_MAX_OUTLINED:][0])
    best = Image.fromarray(np.uint8(255) * (shares >= least))
    best = best.resize(veil.size, Image.Resampling.NEAREST)
    veil.paste(_OUTLINE, mask=best.filter(ImageFilter.FIND_EDGES))
    veil.save(content := io.BytesIO(), "PNG")
    return EmbeddedMedia(content.getvalue(), "image/png", f"Where {label} scores highest")


def heat_map_of(
    model: FittedModel, sample: LabeledData, label: int, picture: EmbeddedMedia
) -> EmbeddedMedia | None:
    if not model.n_cells:
        return None
    return heat_map(model.explain(sample)[0][:, label], sample.label_names[label], picture)


def heat_map_sections(
    model: FittedModel, scored: Evaluation, encoded: LabeledData
) -> list[Section]:
    """Show pictures with a predicted label, taken at even steps so as not to pick the best."""
    predictions, cards = scored.predictions, []
    labelled = np.flatnonzero(predictions.labels.any(axis=1))
    if not (model.encoder and model.n_cells and len(labelled)):
        return []
    for row in labelled[:: -(-len(labelled) // _N_PICTURES)]:
        sample, order = scored.data[row], np.argsort(-predictions.logits[row])
        limits = _PICTURE_SIDE, _PICTURE_BYTES, model.encoder_config
        [jpeg] = kind_of(sample).load_thumbnails(sample.X, *limits)
        assert jpeg
        picture = EmbeddedMedia(jpeg, "image/jpeg", sample.ids[0])
        [scores], [marks] = model.explain(encoded[row]), Targets.of(sample).marks
        for label in order[predictions.labels[row, order]][:_LABELS_PER_PICTURE]:
            name, chance = sample.label_names[label], expit(predictions.logits[row, label])
            lines = [
                f"Probability {chance:.0%}, {_OUTCOMES.get(marks[label], 'not checked')}",
                sample.ids[0],
            ]
            cards.append(
                ThumbnailCard(picture, name, lines, heat_map(scores[:, label], name, picture))
            )
    note = (
        "Some of the scored pictures, with their likeliest labels. The outlined cells show the "
        "label most. “raymiml predict --instances” lists every cell's box and scores."
    )
    return [Section("heat-maps", "Where the labels are", [note], cards=cards)]


def slide_sections(model: FittedModel, scored: Evaluation) -> list[Section]:
    """Draw some bags whose instances have coordinates, taken at even steps as pictures are."""
    predictions, cards = scored.predictions, []
    labelled = np.flatnonzero(predictions.labels.any(axis=1))
    if model.encoder or model.n_cells or not (model.predictor.can_explain and len(labelled)):
        return []
    for row in labelled[:: -(-len(labelled) // _N_SLIDES)]:
        slide = loaded(model.encode(scored.data[row]), with_instance_columns=True)
        if not (boxes := instance_boxes(slide)):
            continue
        [scores], [marks] = model.score_instances(slide).probabilities, Targets.of(slide).marks
        order = np.argsort(-predictions.logits[row])
        for label in order[predictions.labels[row, order]][:_LABELS_PER_PICTURE]:
            name, chance = slide.label_names[label], expit(predictions.logits[row, label])
            outcome = f"Probability {chance:.0%}, {_OUTCOMES.get(marks[label], 'not checked')}"
            picture = plots.slide(*_on_grid(boxes[0], scores[:, label]))
            cards.append(ThumbnailCard(picture, name, [outcome, slide.ids[0]]))
    note = (
        "Some of the scored slides, with each patch's probability of a predicted label. "
        "“raymiml predict --instances patches.geojson” writes them for QuPath."
    )
    return [Section("slides", "Heat maps", [note], cards=cards)] if cards else []


def _on_grid(boxes: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, list[float]]:
    """Give a grid with the highest score in each cell or NaN, and its left, right, bottom, top."""
    corner = boxes[:, :2].min(axis=0)
    step = max(boxes[0, 2] - boxes[0, 0], np.ptp(boxes[:, :2], axis=0).max() / _MAX_GRID_SIDE)
    columns, rows = np.round((boxes[:, :2] - corner) / step).astype(int).T
    grid = np.full((rows.max() + 1, columns.max() + 1), np.nan)
    np.fmax.at(grid, (rows, columns), scores)
    right, bottom = corner + step * np.array(grid.shape[::-1])
    return grid, [corner[0], right, bottom, corner[1]]
