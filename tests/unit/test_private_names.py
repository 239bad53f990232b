"""Holds the list of private names to the code that touches vLLM."""

import ast
import collections
import dataclasses
from array import array
from pathlib import Path

import vllm.config
from vllm.engine.arg_utils import AsyncEngineArgs

from cluster.config.vllm_args import FlexibleArgumentParser, cli_args
from tests.support.private_names import ASCEND_NAMES, PRIVATE_NAMES
from tests.support.real import ROOT

OURS = {path: ast.parse(path.read_text()) for path in (ROOT / "cluster").rglob("*.py")}
BESIDE_VLLM = (
    *("engine", "pod", "router/tokenize", "config/vllm_args.py"),
    *("protocol/accepting.py", "protocol/handed_ids.py", "config/vllm_app.py"),
    "protocol/placeholders.py",
)
SEAM = [
    tree for path, tree in OURS.items() if any(path.is_relative_to(ROOT / "cluster" / each) for each in BESIDE_VLLM)
]
EVERY_NAME = PRIVATE_NAMES + ASCEND_NAMES
LISTED = {name.attribute for name in EVERY_NAME} | {name.owner for name in EVERY_NAME}
# The attributes that the code takes from objects that are not vLLM's. Add to it only what another library documents.
OF_OTHER_LIBRARIES = """
_replace accept add_argument add_done_callback add_reader add_signal_handler args as_strided backend_tokenizer bind
cache_clear cancel children cleanup connect_accepted_socket content cpu_times create_task dim dist done dropout
encode_batch_fast exception execute fileno from_buffer get_added_tokens_decoder getsockname headers hexdigest hset
is_running is_set keep_system_messages linger map maxsize model_type no_padding no_truncation normalized
num_special_tokens_to_add ok parse_args pipeline poll post raise_for_status randint rcvhwm recv reset result
returncode run_forever
scope search seek send_signal set set_defaults setsockopt shape should_exit single_word snapshot_download sndhwm socket
split_special_tokens ssl st_ctime_ns st_ino st_mtime_ns st_size stdin stride sub substitute tell to_json_string
to_str truncate user user_middleware value warning chunk clamp is_set movedim new_zeros raise_for_status to
add_route enter_context errors path_params makefile model_validate sendall fullmatch readline remove_reader strerror
detach set_timeout server exception_handlers model_rebuild addFilter addHandler available hostname kill setLevel signal
dispatch_function finditer get_vocab getattr is_safe_attribute sequence_ids undefined
"""


def nodes(trees, kind):
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kind)]


def root_of(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return getattr(node, "id", None)


def touched(tree):
    """The names that a module imports from vLLM, or takes from an object that could be vLLM's."""
    names, libraries = set(), set()
    for node in nodes([tree], ast.Import):
        libraries |= {(alias.asname or alias.name).partition(".")[0] for alias in node.names} - {"vllm"}
    for node in nodes([tree], ast.ImportFrom):
        if node.module.startswith("vllm"):
            names |= {alias.name for alias in node.names}
        else:
            libraries |= {alias.asname or alias.name for alias in node.names}
    names |= {node.attr for node in nodes([tree], ast.Attribute) if root_of(node) not in libraries}
    for call in nodes([tree], ast.Call):
        if getattr(call.func, "id", None) in ("getattr", "hasattr", "setattr", "replace_name"):
            names |= {each.value for each in call.args[1:2] if isinstance(each, ast.Constant)}
    return names


def defined_by_us():
    trees = OURS.values()
    names = {node.name for node in nodes(trees, ast.FunctionDef | ast.AsyncFunctionDef)}
    for node in nodes(trees, ast.Attribute):
        if isinstance(node.ctx, ast.Store) and getattr(node.value, "id", None) == "self":
            names.add(node.attr)
    for owner in nodes(trees, ast.ClassDef):
        names |= {each.target.id for each in owner.body if isinstance(each, ast.AnnAssign)}
    return names


def documented_by_vllm():
    """Its flags, its configs and their fields, and the modules that hold listed names."""
    configs = [each for each in vars(vllm.config).values() if dataclasses.is_dataclass(each)]
    names = {field.name for config in [*configs, AsyncEngineArgs] for field in dataclasses.fields(config)}
    names |= {config.__name__ for config in configs}
    names |= {action.dest for action in cli_args.make_arg_parser(FlexibleArgumentParser())._actions}
    names.add("engine_client")  # of the app's state, which its plugins are given
    return names | {name.module.rpartition(".")[2] for name in PRIVATE_NAMES}


def of_python():
    containers = [list, dict, set, str, bytes, int, type, array, Path, *vars(collections).values()]
    return {name for container in containers if isinstance(container, type) for name in dir(container)}


def unlisted(trees):
    known = LISTED | defined_by_us() | documented_by_vllm() | of_python() | set(OF_OTHER_LIBRARIES.split())
    names = {name for tree in trees for name in touched(tree)}
    return sorted(name for name in names - known if not name.startswith(("warmpod", "__")))


def test_the_code_touches_no_name_of_vllm_that_is_not_listed():
    names = unlisted(SEAM)
    assert not names, f"Add each to private_names.py if it is vLLM's, or else to OF_OTHER_LIBRARIES: {names}"


def test_a_new_import_read_or_patch_would_be_found():
    code = "from vllm.v1 import Novel\nscheduler._novel_read\nscheduler.novel_patch = getattr(step, 'novel_probe')"
    assert unlisted([ast.parse(code)]) == ["Novel", "_novel_read", "novel_patch", "novel_probe"]


def test_each_listed_name_is_in_the_code():
    words = {name for tree in SEAM for name in touched(tree)}
    words |= {node.attr for node in nodes(SEAM, ast.Attribute)} | {node.id for node in nodes(SEAM, ast.Name)}
    words |= {node.name for node in nodes(SEAM, ast.FunctionDef | ast.AsyncFunctionDef)}
    words |= {node.arg for node in nodes(SEAM, ast.keyword)} | {node.value for node in nodes(SEAM, ast.Constant)}
    assert [name.label for name in EVERY_NAME if name.attribute not in words] == []
