-- Passes a request to a router, and its answer to the client. Once a stream has begun, the rest of it comes straight
-- from the pod. cluster/protocol/stream_handoff.py describes the headers.
--
-- HAProxy itself stands on both sides of this script, so each message here is well formed, and each request has a
-- length. It runs no clean-up code for a client that has left. It collects the garbage, and that closes the sockets.

local ROUTERS = ... -- the socket behind which Serve's rules choose a router
local CONNECT_S, SILENCE_S = 5, 24 * 3600 -- the routers decide when a pod has been silent for too long
local PIECE_BYTES = 65521 -- a prime, so that pieces seldom just fill a buffer
local MAX_KIB = 256 * 1024 -- for all that the script holds on one thread

local REST, IF_BROKEN = "x-warmpod-rest", "x-warmpod-if-broken"
local NOT_PASSED_ON = { ["connection"] = true, ["expect"] = true, [REST] = true, [IF_BROKEN] = true }
-- The router watches for a client that leaves, so Serve need not start two more tasks for that. One of those would also
-- ask for the body at once.
local OUR_HEADERS = "expect: 100-continue\r\nx-request-disconnect-disabled: ?1\r\n"
local LAST_CHUNK = "0\r\n\r\n"
local KEEP_ALIVE = ": keep-alive\n\n"

local function connect(...)
    local socket = core.tcp()
    socket:settimeout(CONNECT_S)
    if not socket:connect(...) then
        return nil
    end
    socket:settimeout(SILENCE_S)
    return socket
end

-- Returns a message's first line, the headers to pass on as text, and all headers by name. Or nothing, if it breaks off.
local function read_head(read_line)
    local first, kept, named = read_line(), {}, {}
    while first do
        local line = read_line()
        if line == "" then
            return first, table.concat(kept), named
        end
        local name, value = (line or ""):match("^([^:]+): ?(.*)$")
        if not name then
            return nil
        end
        named[name] = value
        if not NOT_PASSED_ON[name] then
            kept[#kept + 1] = line .. "\r\n"
        end
    end
end

local function read_answers_head(socket)
    return read_head(function()
        return socket:receive("*l")
    end)
end

-- Returns the length of a whole chunk's data, and the chunk. Or nothing, if the body breaks off.
local function read_chunk(socket)
    local line = socket:receive("*l")
    local length = line and tonumber(line, 16)
    local data = length and socket:receive(length + 2)
    if data and #data == length + 2 then
        return length, string.format("%x\r\n", length) .. data -- the line keeps its \r where a buffer wraps
    end
end

local function send_chunk(client, data)
    if data ~= "" then
        client:send(string.format("%x\r\n", #data) .. data .. "\r\n")
    end
end

-- Stops before the last chunk, or after so many bytes. Returns whether it got that far.
local function pass_chunks(socket, client, max_bytes)
    while max_bytes > 0 do
        local length, chunk = read_chunk(socket)
        if not length or length == 0 then
            return length == 0
        end
        client:send(chunk)
        max_bytes = max_bytes - length
    end
    return true
end

local function pass_bytes(router, client, count)
    while count > 0 do
        local piece = router:receive(math.min(count, PIECE_BYTES))
        if not piece then
            return
        end
        client:send(piece)
        count = count - #piece
    end
end

-- A send that begins on a socket whose buffer is just full may never be woken (hlua_socket_write_yield in hlua.c). So
-- a body goes in one send, unless so many are being uploaded that they would take too much memory.
local function upload(client, router, count)
    local pieces = {}
    while count > 0 do
        local piece = client:receive(math.min(count, PIECE_BYTES))
        if piece == "" then
            return false
        end
        pieces[#pieces + 1], count = piece, count - #piece
        if count > 0 and collectgarbage("count") > MAX_KIB then
            if router:send(table.concat(pieces)) < 0 then
                return true -- the router has refused it already
            end
            pieces = {}
        end
    end
    router:send(table.concat(pieces))
    return true
end

-- A router that says any more has given the pod up. One that dies says nothing, and the stream goes on.
local function watch_router(router, watch)
    local length = read_chunk(router)
    local pod = watch.pod
    if pod and length and length > 0 then
        pod:close()
    end
    router:close()
end

local function pass_rest(router, client, host, port, path)
    local pod = connect(host, tonumber(port))
    if not pod then
        return false
    end
    pod:send("GET " .. path .. " HTTP/1.1\r\nhost: " .. host .. "\r\n\r\n")
    local watch = setmetatable({ pod = pod }, { __mode = "v" }) -- weak, so that the socket goes with its client
    core.register_task(watch_router, router, watch)
    local is_whole = (read_answers_head(pod) or ""):find(" 200 ") and pass_chunks(pod, client, math.huge)
    pod:close()
    return is_whole
end

local function end_broken_stream(client, named)
    send_chunk(client, (named[IF_BROKEN]:gsub("\\n", "\n")))
    client:send(LAST_CHUNK)
end

-- Returns whether the stream was whole. The router's own answer ends a moment later, so its socket is left to
-- `watch_router`. Closed any sooner, it would cost HAProxy its connection to the router.
local function pass_carried_stream(router, client, named, directions, passed_bytes)
    local first_bytes, host, port, path = directions:match("^(%d+) (%S+) (%d+) (%S+)$")
    if not pass_chunks(router, client, tonumber(first_bytes) - passed_bytes) then
        return
    end
    if not pass_rest(router, client, host, port, path) then
        return end_broken_stream(client, named)
    end
    client:send(LAST_CHUNK)
    return true
end

-- Returns the first other event, and what has been read after it. Or nothing, if the body ends first. HAProxy joins and
-- splits chunks as it likes.
local function pass_keep_alives(router, client)
    local unsent = ""
    while true do
        local event, after = unsent:match("^(.-\n\n)(.*)$")
        if event == KEEP_ALIVE then
            send_chunk(client, event)
            unsent = after
        elseif event then
            return event, after
        else
            local length, chunk = read_chunk(router)
            if not length or length == 0 then
                return nil
            end
            unsent = unsent .. chunk:sub(-length - 2, -3)
        end
    end
end

local function pass_waiting_stream(router, client, named)
    local event, after = pass_keep_alives(router, client)
    if not event then
        return end_broken_stream(client, named)
    end
    local directions = event:match("^: x%-warmpod%-rest (.*)\n\n$")
    if directions then
        send_chunk(client, after)
        return pass_carried_stream(router, client, named, directions, #after)
    end
    send_chunk(client, event .. after)
    if pass_chunks(router, client, math.huge) then
        client:send(LAST_CHUNK)
    end
end

-- Where an answer breaks off, this just ends. HAProxy then cuts the client's connection, or answers with an error.
local function pass_answer(router, client, first, headers, named)
    if not first then
        return
    end
    client:send(first .. "\r\n" .. headers .. "\r\n")
    if named[REST] == "later" then
        return pass_waiting_stream(router, client, named)
    elseif named[REST] then
        return pass_carried_stream(router, client, named, named[REST], 0)
    elseif named["content-length"] then
        pass_bytes(router, client, tonumber(named["content-length"]))
    elseif pass_chunks(router, client, math.huge) then
        client:send(LAST_CHUNK)
    end
end

-- The router asks for the body once it has checked the key. Until then, nothing here waits for the client.
local function carry(client, router)
    local request, headers, named = read_head(function()
        return client:getline():match("^(.*)\r\n$")
    end)
    if not request then
        return
    end
    router:send(request:gsub("1%.0$", "1.1") .. "\r\n" .. headers .. OUR_HEADERS .. "\r\n")
    local status, answers_headers, answers_named = read_answers_head(router)
    if not (status or ""):find(" 100 ") then
        return pass_answer(router, client, status, answers_headers, answers_named)
    end
    if named["expect"] then
        client:send("HTTP/1.1 100 Continue\r\n\r\n")
    end
    if upload(client, router, tonumber(named["content-length"])) then
        return pass_answer(router, client, read_answers_head(router))
    end
end

core.register_service("warmpod_carry", "tcp", function(client)
    local router = connect("unix@" .. ROUTERS)
    if not router then
        return
    end
    local is_watched = carry(client, router)
    if not is_watched then
        router:close()
    end
end)
