"""Answers with its version. It knows nothing of draining: SIGTERM ends it in the middle of a request."""

import http.server
import sys
import time


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(sys.argv[1].encode())

    def do_POST(self) -> None:
        time.sleep(0.5)
        self.do_GET()


http.server.ThreadingHTTPServer(("", 8080), Handler).serve_forever()
