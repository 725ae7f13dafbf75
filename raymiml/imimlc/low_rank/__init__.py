"""Fit either recipe on large data in passes, with Nystroem features against landmark bags.

The models have the form of the exact ones, with the landmarks as support vectors. Stage 1 learns
from a sample. One pass over all bags then sums the base SVMs' normal equations, and keeps the
features only of the bags that stage 3 learns from.

All columns share one Gram matrix, of all bags, so that a batch's sums stay small. In `auto`, a bag
that a coded column leaves out has the target 0. `paper` decides by each column's sign, and takes
more care: see `low_rank.paper`.
"""
