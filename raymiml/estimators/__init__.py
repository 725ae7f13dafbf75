"""The scikit-learn faces: they check input, choose where to run, and hold the fitted state."""
