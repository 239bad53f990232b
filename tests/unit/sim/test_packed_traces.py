import bz2
import gzip
import lzma

import pytest

from cluster.errors import WarmpodError
from cluster.sim.traces import read_trace

LINE = b'{"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [1, 2]}\n'


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("GZ", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_packed_trace_reads_like_a_plain_one_and_a_cut_one_is_refused(tmp_path, suffix, library):
    (tmp_path / "plain").write_bytes(LINE)
    packed = tmp_path / f"trace.jsonl.{suffix}"
    packed.write_bytes(library.compress(LINE))
    assert read_trace(packed) == read_trace(tmp_path) == read_trace(tmp_path / "plain")
    packed.write_bytes(library.compress(LINE)[:-9])
    with pytest.raises(WarmpodError, match="Cannot read"):
        read_trace(packed)
