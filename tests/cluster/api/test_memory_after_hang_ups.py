import contextlib
import json
import socket
from urllib.parse import urlsplit

import pytest

from support.files import cat, file_part, paged, user
from support.server import eventually

pytestmark = pytest.mark.extended


def test_the_vision_stages_memory_comes_back_after_hang_ups_on_long_pdfs(server, chat):
    [vision] = [each for each in server.descendants() if "Stage[vision]" in " ".join(each.cmdline())]
    chat(user(file_part(paged([cat((612, 792))], "PDF")), "What is it?"))
    before = vision.memory_info().rss

    def grown_mb():
        return (vision.memory_info().rss - before) / 2**20

    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    with contextlib.ExitStack() as connections:
        for number in range(8):
            body = json.dumps({"messages": user(file_part(paged([cat((300, 400 + number))] * 100, "PDF")), "Read.")})
            connection = connections.enter_context(socket.create_connection(("127.0.0.1", urlsplit(server.url).port)))
            connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        peak = eventually(lambda: (grown := grown_mb()) > 900 and grown, timeout=300)
    try:
        eventually(lambda: grown_mb() < 200, timeout=120)
    finally:
        print(f"the stage grew by {peak:.0f} MB, and stays {grown_mb():.0f} MB larger")
