"""Each request's record, from which its router makes the access log's line, the usage and the totals."""
