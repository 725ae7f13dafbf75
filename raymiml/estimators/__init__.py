"""IMIMLC, CoASL, the baselines, and the registry of methods.

A method is a scikit-learn estimator (`base`) over a `MethodSpec` (`spec`), whose fit takes a
`FitContext` (`context`) and returns a `FittedModel` (`fitted`). Runs use the last three only.
"""
