"""Recognise a row per sample and label with a confidence of 1 or 0, as Open Images has."""

from raymiml.core.errors import InputError
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables import usual_names as usual
from raymiml.data.readers.tables.cells import is_number
from raymiml.data.readers.tables.table import Table


def with_confidence(table: Table, options: ReadOptions, keyword: str) -> tuple[Table, ReadOptions]:
    """Make the column "confidence" a label column, beside the one that names the label.

    keyword: the one that names this table's label columns.
    """
    confidence = table.find("confidence")
    if not confidence or (keyword == "labels" and options.label_file):
        return table, options
    given = list(filter(None, map(table.find, getattr(options, keyword) or ())))
    names = given or [name for name in table.names if usual.is_named(name, usual.LABEL_WORD)]
    if len(names) != 1 or not table[names[0]].is_text or table[names[0]].is_lists:
        return table, options
    others = [column for name, column in table.columns.items() if name not in (confidence, *names)]
    image_id = table.find("ImageID") if names[0] == "LabelName" else None
    has_features = keyword == "labels" and not image_id and any(c.is_numeric for c in others[1:])
    if has_features or not (image_id or any(not column.is_unique for column in others[:2])):
        return table, options
    if not table[confidence].is_marks:
        values = [float(x.replace(",", ".")) for x in filter(is_number, table[confidence].distinct)]
        if values and min(values) == 0 and max(values) <= 1:
            raise InputError(
                f'{table.source}: "{confidence}" holds fractions and 0, so it is not clear which '
                "rows mark a label as present. Round it to 1 and 0."
            )
        return table, options
    labels = [*names, confidence]
    paths = {image_id: "path"} if image_id and not options.features else {}
    table = table.with_known(dict.fromkeys(labels, "labels") | paths)
    return table, options.with_keywords(**{keyword: labels}) if given else options
