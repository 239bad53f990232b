"""Keeps a Redis server under its `maxmemory`, by what it really allocates.

The evictor holds the server at `REDIS_FILL`. It hears of a write only afterwards, so a writer first reserves room, and
is refused once the server and all reservations together would pass `WRITE_CEILING`.
"""

REDIS_FILL = 0.8  # of `maxmemory`
WRITE_CEILING = 0.9  # the rest is for the replies to readers, which Redis counts too
KEY_BYTES = 256  # a piece's name, its object and its place in the table of keys
STRING_HEADER_BYTES = 18  # the longest in Redis's sds.h, with the final zero
PAGE_BYTES = 4096
LIBC_MAPS_FROM_BYTES = 128 << 10
QUERY_SLACK_BYTES = 1 << 20  # before 7.0, Redis grows a query buffer by up to this much more than it needs (sds.c)
CLIENT_BYTES = 64 << 10

# Outside the pieces' prefix, under which a scan takes each key for a string.
RESERVATIONS_KEY = "warmpod:store-room:reserved"  # "BYTES:TOKEN", scored by the second at which it lapses
WANTED_KEY = "warmpod:store-room:wanted"  # the largest reservation that was refused in the last second
RESERVATION_S = 15  # then its writer is taken for dead
GRANTED, REFUSED, TOO_LARGE = range(3)

# It leaves room for the largest waiting write, which a stream of small ones would otherwise starve.
# An account may lack the right to INFO. Its writes are then not held back.
RESERVE = f"""
local memory = redis.pcall('INFO', 'memory')
local limit = type(memory) == 'string' and tonumber(memory:match('%smaxmemory:(%d+)')) or 0
if limit == 0 then return {GRANTED} end
local needed = tonumber(ARGV[1]:match('%d+'))
if needed > limit * {REDIS_FILL} then return {TOO_LARGE} end

local now = tonumber(redis.call('TIME')[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, now)
local taken = tonumber(memory:match('%sused_memory:(%d+)'))
for _, reservation in ipairs(redis.call('ZRANGE', KEYS[1], 0, -1)) do
    taken = taken + tonumber(reservation:match('%d+'))
end
local wanted = tonumber(redis.call('GET', KEYS[2])) or 0
if taken + math.max(needed, wanted) > limit * {WRITE_CEILING} then
    if needed >= wanted then redis.call('SET', KEYS[2], ARGV[1]:match('%d+'), 'EX', 1) end
    return {REFUSED}
end
redis.call('ZADD', KEYS[1], now + {RESERVATION_S}, ARGV[1])
redis.call('EXPIRE', KEYS[1], {RESERVATION_S})
return {GRANTED}
"""


class StoreFull(Exception):
    """Nothing was written. The write can succeed once the evictor has made room."""


def stored_bytes(size_bytes: int, allocator: str) -> int:
    """What a piece takes in a server with this `mem_allocator`."""
    string_bytes = size_bytes + STRING_HEADER_BYTES
    if allocator == "libc":
        return KEY_BYTES + _round_up(string_bytes, PAGE_BYTES if string_bytes >= LIBC_MAPS_FROM_BYTES else 16)
    return KEY_BYTES + _size_class(string_bytes)


def bytes_to_reserve(size_bytes: int) -> int:
    """The query buffer becomes the value, and Redis gives the client another as large (networking.c)."""
    buffer_bytes = size_bytes + STRING_HEADER_BYTES + min(size_bytes, QUERY_SLACK_BYTES)
    return 2 * _size_class(buffer_bytes) + CLIENT_BYTES


def _size_class(size_bytes: int) -> int:
    """jemalloc has four sizes to each doubling (sc.h), so a power of two with a checksum takes a quarter more."""
    doubling_bytes = 1 << ((size_bytes - 1).bit_length() - 1)
    return _round_up(size_bytes, max(doubling_bytes // 4, 16))


def _round_up(size_bytes: int, step_bytes: int) -> int:
    return -(-size_bytes // step_bytes) * step_bytes
