# From the root of the checkout: docker build -f deploy/images/cpu.Dockerfile -t warmpod:cpu .
# For the head of Ascend pods, add --build-arg PINS=cpu-vllm-0.30, and name it warmpod:cpu-vllm-0.30.
FROM python:3.12-slim-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends g++ ibverbs-providers libnuma1 wget \
    && rm -rf /var/lib/apt/lists/*
ARG PINS=cpu
COPY deploy/requirements /opt/warmpod/pins
RUN pip install --no-cache-dir --no-deps --require-hashes -r "/opt/warmpod/pins/$PINS.txt"
COPY . /opt/warmpod/source
RUN pip install --no-cache-dir --no-deps /opt/warmpod/source
RUN python -m cluster.launch.proxy.launcher /opt/warmpod
ENV RAY_SERVE_HAPROXY_BINARY_PATH=/opt/warmpod/warmpod-haproxy
RUN bash /opt/warmpod/source/deploy/images/add-user.sh
WORKDIR /home/warmpod
# Ray wants one Python release on all nodes. Images of different makers agree only up to the minor version.
ENV RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
