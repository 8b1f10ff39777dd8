FROM python:3.12-slim AS build
RUN python -m venv /opt/shapeserve
COPY pyproject.toml README.md LICENSE /source/
COPY app /source/app
RUN /opt/shapeserve/bin/pip install --no-cache-dir "/source[train,otel]"

FROM python:3.12-slim
# ONNX Runtime's text operators ask for this locale.
RUN apt-get update \
    && apt-get install -y --no-install-recommends locales \
    && localedef -i en_US -f UTF-8 en_US.UTF-8 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home shapeserve \
    && install -d -o shapeserve /state \
    && install -d /models
COPY --from=build /opt/shapeserve /opt/shapeserve
ENV PATH=/opt/shapeserve/bin:$PATH
ENV LANG=en_US.UTF-8
ENV ORT_DISABLE_TELEMETRY=1
ENV SHAPESERVE_PATH=/models
ENV SHAPESERVE_STATE_DIR=/state
ENV SHAPESERVE_HOST=0.0.0.0
ENV SHAPESERVE_PORT=8000
USER 10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s CMD ["python", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['SHAPESERVE_PORT'])); c.request('GET', '/health/ready'); sys.exit(c.getresponse().status != 200)"]
CMD ["shapeserve", "serve"]
