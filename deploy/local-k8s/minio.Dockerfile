# `scripts/build-image minio` builds this around the minio program that it installs.
ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}
COPY minio /usr/local/bin/minio
USER 1000:1000
ENTRYPOINT ["minio"]
