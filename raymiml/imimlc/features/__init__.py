"""Stage 1 of `recipe="auto"`, which `featurizer` leads: bags become embeddings and bag logits."""
