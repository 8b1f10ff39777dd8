# The image of rayservice.yaml: docker build -f deploy/ray.Dockerfile -t shapeserve-ray:0.1.0 .
FROM rayproject/ray:2.61.0-py312
COPY --chown=ray pyproject.toml README.md LICENSE /tmp/source/
COPY --chown=ray app /tmp/source/app
# Where the second file exists, Ray does not ask the metadata addresses which cloud it is in.
RUN pip install --no-cache-dir "/tmp/source[all,ray,otel]" \
    && rm -rf /tmp/source \
    && echo '{}' > ~/ray_bootstrap_config.yaml
ENV ORT_DISABLE_TELEMETRY=1
