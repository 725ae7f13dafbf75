"""Co-ASL (Marinov, Ghiassi, Younesian and Chen) in torch: co-teaching with the asymmetric loss.

Two peer networks, the paper's f and g, each select the labels that the other one trains on.

    In the paper                             In the code
    Section 3.2, the asymmetric loss         loss.asymmetric_loss
    Algorithm 1, lines 2 to 4: the epochs    loop.train
    Lines 5 to 11: one batch                 train_state.TrainState.step
    Line 7: the small-loss selection         selection.SmallLossSampleSelection
    Lines 8 to 11: the exchange              selection.exchange_selections
    The networks f and g                     networks.PeerEnsemble

`selection.EntrySelection`, the default rule, is not in the paper. It selects entries, where an
entry is one label of one sample: positive (1), negative (0) or unchecked (NaN).

Nor are the blend, which joins the peers with a network of plain cross-entropy, and `decisions`,
which calibrates the result. A fit goes through `inputs`, `recipe.train_recipe` and `decisions`.

In shapes, B is the size of the global batch, which is all workers' together, and L is the number
of labels. `config` and `inputs` import no torch.

The keys of a `state_dict` belong to the checkpoint's format, and stay as they are where an
attribute has another name.
"""
