# From the root of the checkout: docker build -f deploy/images/cuda.Dockerfile -t warmpod:cuda .
# The pins bring CUDA's libraries and nvcc. Triton and nvcc compile with gcc.
FROM python:3.12-slim-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends g++ ibverbs-providers libnuma1 wget \
    && rm -rf /var/lib/apt/lists/*
COPY deploy/requirements /opt/warmpod/pins
RUN pip install --no-cache-dir --no-deps --require-hashes -r /opt/warmpod/pins/gpu.txt
COPY . /opt/warmpod/source
RUN pip install --no-cache-dir --no-deps /opt/warmpod/source
ENV CUDA_HOME=/opt/warmpod/cuda
ENV PATH=$PATH:$CUDA_HOME/bin
RUN python -m cluster.launch.cuda_home "$CUDA_HOME"
RUN python -m cluster.launch.proxy.launcher /opt/warmpod
ENV RAY_SERVE_HAPROXY_BINARY_PATH=/opt/warmpod/warmpod-haproxy
RUN bash /opt/warmpod/source/deploy/images/add-user.sh
WORKDIR /home/warmpod
# Ray wants one Python release on all nodes. Images of different makers agree only up to the minor version.
ENV RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
