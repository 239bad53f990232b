# From the root of the checkout: docker build -f deploy/images/910b.Dockerfile -t warmpod:910b .
# The base has CANN and the plugin. Installing warmpod replaces its older Ray. Its Python must be 3.11.
ARG BASE=quay.io/ascend/vllm-ascend:v0.30.0.post2
FROM $BASE
COPY . /opt/warmpod/source
RUN pip install --no-cache-dir /opt/warmpod/source
# Ray wants one Python release on all nodes. Images of different makers agree only up to the minor version.
ENV RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
ENTRYPOINT []
