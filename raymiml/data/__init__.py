"""`LabeledData`, the kinds of sample, alignment to a model, and the readers."""
