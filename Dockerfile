FROM python:3.12-slim AS build
RUN python -m venv /opt/shapeserve
COPY pyproject.toml README.md LICENSE /source/
COPY app /source/app
RUN /opt/shapeserve/bin/pip install --no-cache-dir "/source[all,otel]"

FROM build AS build-cuda
# The two packages install the same files. The extras bring CUDA's own libraries.
RUN /opt/shapeserve/bin/pip uninstall -y onnxruntime \
    && /opt/shapeserve/bin/pip install --no-cache-dir "onnxruntime-gpu[cuda,cudnn]>=1.31"

FROM python:3.12-slim AS base
# ONNX Runtime's text operators ask for this locale.
RUN apt-get update \
    && apt-get install -y --no-install-recommends locales \
    && localedef -i en_US -f UTF-8 en_US.UTF-8 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home shapeserve \
    && install -d -o shapeserve /state \
    && install -d /models
ENV PATH=/opt/shapeserve/bin:$PATH
ENV LANG=en_US.UTF-8
ENV ORT_DISABLE_TELEMETRY=1
# Or a URL, such as hf://ORG/NAME or s3://BUCKET/PREFIX. Downloads are kept in /state.
ENV SHAPESERVE_PATH=/models
ENV SHAPESERVE_STATE_DIR=/state
ENV SHAPESERVE_HOST=0.0.0.0
ENV SHAPESERVE_PORT=8000
USER 10001
EXPOSE 8000 8001
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s CMD ["python", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['SHAPESERVE_PORT'])); c.request('GET', '/health/ready'); sys.exit(c.getresponse().status != 200)"]
CMD ["shapeserve", "serve"]

FROM base AS cuda
COPY --from=build-cuda /opt/shapeserve /opt/shapeserve
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility SHAPESERVE_DEVICE=cuda

# Last, so that it is the default.
FROM base AS cpu
COPY --from=build /opt/shapeserve /opt/shapeserve
