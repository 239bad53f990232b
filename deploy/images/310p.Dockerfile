# From the root of the checkout: docker build -f deploy/images/310p.Dockerfile -t warmpod:310p .
# The base has Python 3.12, CANN, vLLM and the plugin. Its entry point is kept.
ARG BASE=quay.io/ascend/vllm-ascend:v0.30.0rc2-310p
FROM $BASE
RUN python3 -c "import sys; sys.version_info[:2] == (3, 12) or sys.exit('The base must have Python 3.12, as the head has')"
# KubeRay and Ray's podman workers skip the entry point, so the image itself must carry CANN's variables.
RUN test -d "${ASCEND_HOME_PATH:?The base must set the variables of CANN with ENV}"
RUN apt-get update && apt-get install -y --no-install-recommends ibverbs-providers libnuma1 wget \
    && rm -rf /var/lib/apt/lists/*
COPY . /opt/warmpod/source
# The base's Ray gives way to that of the other images, and what its packages require of each other stays true.
RUN python3 -P /opt/warmpod/source/cluster/launch/constraints.py >/opt/warmpod/constraints.txt \
    && grep -o '^ray==[^ ]*' /opt/warmpod/source/deploy/requirements/cpu.txt >>/opt/warmpod/constraints.txt
RUN pip install --no-cache-dir --constraint /opt/warmpod/constraints.txt "/opt/warmpod/source[nixl]"
# The base adds this folder of its libraries only in root's .bashrc. The linter cannot see the base's variables.
# tally ignore=buildkit/UndefinedVar
ENV LD_LIBRARY_PATH=$LD_LIBRARY_PATH:/usr/local/lib
RUN python3 -m cluster.launch.proxy.launcher /opt/warmpod
ENV RAY_SERVE_HAPROXY_BINARY_PATH=/opt/warmpod/warmpod-haproxy
RUN bash /opt/warmpod/source/deploy/images/add-user.sh
WORKDIR /home/warmpod
# Ray wants one Python release on all nodes. Images of different makers agree only up to the minor version.
ENV RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
