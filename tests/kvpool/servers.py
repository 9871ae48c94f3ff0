"""`hixl serve` in a process, with an OpenAI client."""

import json
import re
import subprocess
import urllib.request
from contextlib import contextmanager

import openai

from tests.support import HIXL, eventually, is_gone

SLOW = "tests.kvpool.models:Slow"


@contextmanager
def serving(*options, **popen):
    """The client also has the server's `process`, and its first line as `banner`."""
    command = [HIXL, "serve", "--port", "0", "--cache", "32M", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen) as server:
        try:
            line = server.stdout.readline()
            url = re.search(r"http://127.0.0.1\S+v1", line)[0]
            with openai.OpenAI(base_url=url, api_key="the-key", max_retries=0) as client:
                client.process, client.banner = server, line
                pids = [each["pid"] for each in workers(client)]
                yield client
        finally:
            server.terminate()
    eventually(lambda: all(map(is_gone, pids)))


def get(client, path):
    """The status and the text of a request with no key."""
    try:
        response = urllib.request.urlopen(str(client.base_url.join(path)), timeout=60)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


def workers(client):
    return json.loads(get(client, "/health")[1])["workers"]
