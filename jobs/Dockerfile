# An image for a cluster's nodes. It has not been built yet: see docs/ray.md.
#   docker build -f jobs/Dockerfile --build-arg DEVICE=gpu -t REGISTRY/raymiml:gpu .
# Run that in a clone, or in a folder that holds raymiml's wheel and what `raymiml jobs` wrote.

# cpu or gpu
ARG DEVICE=cpu

FROM rayproject/ray:2.61.0-py311-${DEVICE} AS packages
# These come first, so that a change to raymiml or to a job does not install torch again.
COPY --chown=ray jobs/requirements.txt /tmp/requirements.txt
RUN pip install --no-cache-dir --requirement /tmp/requirements.txt

# Only the wheel leaves this stage, so nothing else in the build folder reaches the image.
FROM packages AS wheel
COPY --chown=ray . /tmp/source
WORKDIR /tmp/source
RUN mkdir ../wheel && \
    if [ -f raymiml/__init__.py ]; then pip wheel --no-deps --wheel-dir ../wheel .; \
    elif [ -f raymiml-*.whl ]; then cp raymiml-*.whl ../wheel; \
    else echo "Build in a clone, or in a folder with exactly one wheel of raymiml." >&2; exit 1; fi

FROM packages
COPY --from=wheel --chown=ray /tmp/wheel /tmp/wheel
RUN pip install --no-cache-dir --no-deps /tmp/wheel/raymiml-*.whl
COPY --chown=ray jobs /jobs
ENV PYTHONUNBUFFERED=1 RAY_USAGE_STATS_ENABLED=0
