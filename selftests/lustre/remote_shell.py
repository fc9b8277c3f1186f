# SPDX-License-Identifier: GPL-2.0
"""Runs in a guest: the far end of remote-shell. A login with ssh takes a second when emulated.

It reads a command up to a NUL. It answers with the command's output, then each line of its errors
after the byte 2, then its status after the byte 1.
"""

import socketserver
import subprocess
import sys
import tempfile

PORT = 514


class Handler(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        command = b"".join(iter(lambda: self.rfile.read(1) or b"\0", b"\0"))
        # Files, because a command may leave a child behind that keeps a pipe open.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            done = subprocess.run(
                ("bash", "-c", command),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                check=False,
            )
            out.seek(0)
            err.seek(0)
            lines = [*out.read().splitlines(), *(b"\2" + x for x in err.read().splitlines())]
        self.wfile.write(b"\n".join([*lines, b"\1%d\n" % (done.returncode % 256)]))


if __name__ == "__main__":
    socketserver.ThreadingTCPServer((sys.argv[1], PORT), Handler).serve_forever()
