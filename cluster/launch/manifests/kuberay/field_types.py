"""Gives the values of a pod template the types that Kubernetes wants. The config file leaves them all as text."""

import re
from typing import Any

from pydantic import TypeAdapter, ValidationError

from cluster.errors import WarmpodError

# The fields under core/v1's PodTemplateSpec that are not text, as of Kubernetes 1.37.
BOOLEANS = {
    *("allowPrivilegeEscalation", "automountServiceAccountToken", "blockOwnerDeletion", "chapAuthDiscovery"),
    *("chapAuthSession", "controller", "enableServiceLinks", "hostIPC", "hostNetwork", "hostPID", "hostProcess"),
    *("hostUsers", "optional", "privileged", "readOnly", "readOnlyRootFilesystem", "runAsNonRoot"),
    *("setHostnameAsFQDN", "shareProcessNamespace", "sslEnabled", "stdin", "stdinOnce", "tty"),
}
INTEGERS = {
    *("activeDeadlineSeconds", "containerPort", "defaultMode", "defaultUser", "deletionGracePeriodSeconds"),
    *("expirationSeconds", "failureThreshold", "fsGroup", "generation", "hostPort", "initialDelaySeconds", "lun"),
    *("maxExpirationSeconds", "maxSkew", "minDomains", "partition", "periodSeconds", "priority", "runAsGroup"),
    *("runAsUser", "seconds", "successThreshold", "supplementalGroups", "terminationGracePeriodSeconds"),
    *("timeoutSeconds", "tolerationSeconds", "weight", "mode", "user"),
}
TEXT_PARENTS = {"cephfs", "grpc", "quobyte", "rbd", "seLinuxOptions"}  # under these, `mode` and `user` are text
# Their keys are the operator's own words, and their values are text.
MAPS = {
    *("annotations", "labels", "limits", "matchLabels", "nodeSelector", "options", "overhead", "requests"),
    *("userAnnotations", "volumeAttributes"),
}
_INTEGER = re.compile("-?[0-9]+|0o[0-7]+")


def typed(value: Any, path: tuple[str, ...]) -> Any:
    """`path` holds the keys that lead to the value."""
    if isinstance(value, dict):
        return {str(key): typed(item, (*path, str(key))) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item, path) for item in value]
    if value is None:
        return None
    *_, parent, field = path
    text = str(value)
    if parent in MAPS or (parent in TEXT_PARENTS and field in ("mode", "user")):
        return text
    if field in BOOLEANS:
        try:
            return TypeAdapter(bool).validate_python(text)
        except ValidationError as error:
            raise WarmpodError(f"{'.'.join(path)} must be true or false, not {text}") from error
    must_be_integer = field in INTEGERS or (parent, field) == ("exitCodes", "values")
    if _INTEGER.fullmatch(text) and (must_be_integer or field == "port"):  # a port may also be a name
        is_octal = re.fullmatch("0o?[0-7]+", text)  # a file's mode, such as 0400
        return int(text, 8 if is_octal else 10)
    if must_be_integer:
        raise WarmpodError(f"{'.'.join(path)} must be a whole number, not {text}")
    return text
