"""The mathematics of IMIMLC (Zhang, Luo, Liu and Hou, ACM MM 2024), in NumPy.

Where the paper's equations are:

    1        Fisher vector             `fisher.whitened_gradients`, `fisher.fisher_vectors`
    2        Valid Hamming distance    `coding.soft_labels`, with Z from `coding.code_matrix`
    3        Soft labels               `coding.soft_labels`
    4        Threshold SVM, primal     `paper.fit_threshold_svms`; by default that of `stacking`
    5, 6     Its Lagrangian and dual   `svm.solve_dual`
    7        Its weight vector         `svm.DualCoefficients.margins`
    8        Adaptive threshold        the SVM's intercept, from `svm.solve_dual`

A fit starts in `recipes`. `paper` is the published method, and `auto` is the default, which extends
it: its stage 1 is in `features`, and its stage 3 in `stacking`. `low_rank` fits either on large
data. `paths` runs the exact or the large-data steps, and holds all that is cached or checkpointed.
`codebook` keeps the training instances out of every model.

In shapes, n counts bags, N instances, D features, L labels (the paper's C), G mixture components,
M landmarks (the paper's M is our n) and R Nystroem features. There are d subtasks of k labels. `Y`
is (n, L), of 1, 0 and NaN for an unchecked entry.

The fields of `PaperModel` and `AutoModel`, and of all that they hold, name the model file's arrays.
"""
