"""Answers as stock dynolog does: Kineto's polls on a datagram socket, and its RPC on loopback."""

import json
import socket
import socketserver
import struct
import threading

_HEADER = struct.Struct("Q32s")


class StandInDynolog(socketserver.TCPServer):
    def __init__(self, socket_dir):
        super().__init__(("127.0.0.1", 0), _Rpc)
        self.queued = {}  # by a process's PID and then its ancestors': the request that awaits its poll
        self.hands_over = True
        self._polls = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._polls.bind(f"{socket_dir}/dynolog")
        for serve in (self.serve_forever, self._answer_polls):
            threading.Thread(target=serve, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()  # or its thread spins on the closed socket, and slows every later test
        self.server_close()

    def _answer_polls(self):
        while True:
            datagram, sender = self._polls.recvfrom(4096)
            if not _HEADER.unpack_from(datagram)[1].startswith(b"req"):
                continue
            kinds, count, _ = struct.unpack_from("iiq", datagram, _HEADER.size)
            pids = struct.unpack_from(f"{count}i", datagram, _HEADER.size + 16)
            if self.queued.setdefault(pids, "") and kinds & 2 and self.hands_over:
                config, self.queued[pids] = self.queued[pids].encode(), ""
                self._polls.sendto(_HEADER.pack(len(config), b"req") + config, sender)

    def request(self, call):
        assert call["fn"] == "setKinetOnDemandRequest" and call["job_id"] == 0
        matched, triggered, num_busy = [], [], 0
        for pids in [pids for pids in list(self.queued) if set(pids) & set(call["pids"])]:
            matched.append(pids[0])
            if len(triggered) < call["process_limit"]:
                num_busy += bool(self.queued[pids])
                if not self.queued[pids]:
                    self.queued[pids] = call["config"]
                    triggered.append(pids[0])
        return {
            "processesMatched": matched,
            "activityProfilersTriggered": triggered,
            "activityProfilersBusy": num_busy,
        }


class _Rpc(socketserver.StreamRequestHandler):
    def handle(self):
        (size,) = struct.unpack("i", self.rfile.read(4))
        reply = json.dumps(self.server.request(json.loads(self.rfile.read(size)))).encode()
        self.wfile.write(struct.pack("i", len(reply)) + reply)
