"""A model behind HTTP. `app` builds it for `serve run raymiml.serving:app model=PATH`."""

from raymiml.serving.server import app

__all__ = ["app"]
