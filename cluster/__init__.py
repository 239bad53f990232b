"""warmpod's internals. The public interface is the command, the config file, HTTP and `actors.app:build`."""

import logging

# vLLM's API imports `model_hosting_container_standards`, which makes the root logger drop warnings.
logging.getLogger(__name__).setLevel(logging.WARNING)

__version__ = "0.3.0"
