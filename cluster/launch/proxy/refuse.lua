-- Sends a refusal, and closes the connection. Left alone, HAProxy waits for the rest of a refused request's body for as
-- long as the client likes (http_end_response in http_ana.c).

local MIN_UPLOAD_MS = 20
local MAX_UPLOAD_MS = 1000
local UPLOAD_BYTES_PER_MS = 1000

core.register_action("warmpod_refuse", { "http-res" }, function(txn)
    -- A connection that is closed in the middle of an upload is reset, and its client may then lose the refusal.
    local body_bytes = txn:get_var("txn.body_bytes") or math.maxinteger
    core.msleep(math.min(MIN_UPLOAD_MS + body_bytes // UPLOAD_BYTES_PER_MS, MAX_UPLOAD_MS))

    local reply = txn:reply({ status = txn.f:status(), body = txn.f:res_body() })
    for name, values in pairs(txn.http:res_get_headers()) do
        if name ~= "content-length" and name ~= "transfer-encoding" then
            for _, value in pairs(values) do
                reply:add_header(name, value)
            end
        end
    end
    txn:done(reply)
end)
