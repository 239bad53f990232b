"""An operator's own KV connector. It holds nothing, and like LMCache it stops the engine over a salt that vLLM bars."""

from vllm.distributed.kv_transfer.kv_connector.v1.decode_bench_connector import DecodeBenchConnector


class StrictConnector(DecodeBenchConnector):
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        salt = request.cache_salt or ""
        if "@" in salt or len(salt) > 128:
            raise ValueError(f"no client could give the salt {salt}")
        return 0, False
