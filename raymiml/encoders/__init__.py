"""Encode pictures as vectors, and recordings and texts as bags, with pretrained networks."""
