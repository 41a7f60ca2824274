# The service itself. Sandboxes use the image in runtime/python. Any Debian-based image can be the base.
ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}

# For builds behind a package mirror. Build arguments are not kept in the image's environment.
ARG PIP_CERT
ARG PIP_INDEX_URL

RUN python3 -c 'import ensurepip' 2>/dev/null || { apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/*; }

COPY . /usr/src/exec-service
RUN python3 -m venv /opt/exec-service \
    && /opt/exec-service/bin/pip install --no-cache-dir \
        --constraint /usr/src/exec-service/requirements-dev.lock /usr/src/exec-service \
    && install -d -o 1000 -g 1000 /var/lib/exec-service

ENV PATH=/opt/exec-service/bin:/usr/local/bin:/usr/bin:/bin
USER 1000:1000
EXPOSE 9020
ENTRYPOINT ["exec-service"]
CMD ["serve", "--config", "/etc/exec-service/config.yaml"]
