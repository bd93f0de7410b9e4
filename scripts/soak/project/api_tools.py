"""Tools that send the secret `API_KEY` to the soak test's HTTPS server. Each returns everything that it receives."""

import functools
import gzip
import http.client
import os
import ssl
import urllib.request

from faults import inject_fault


def fetch_with_proxy(token: str, encoding: str, fault: str = ""):
    url = f"https://{os.environ['API_AUTHORITY']}/proxy/{encoding}/{fault}"
    request = urllib.request.Request(url, token.encode(), _build_headers())
    with _get_opener().open(request) as response:
        return _read_response(response, fault)


def fetch_with_keep_alive(token: str, encoding: str, fault: str = ""):
    connection = _get_connection()
    try:
        connection.request("POST", f"/keep_alive/{encoding}/{fault}", token.encode(), _build_headers())
        return _read_response(connection.getresponse(), fault)
    except BaseException:
        connection.close()
        raise


@functools.cache
def _get_opener():
    return urllib.request.build_opener(urllib.request.HTTPSHandler(context=ssl.create_default_context()))


@functools.cache
def _get_connection():
    return http.client.HTTPSConnection(os.environ["API_AUTHORITY"])


def _build_headers():
    return {"Authorization": os.environ["API_KEY"], "Accept-Encoding": "gzip"}


def _read_response(response, fault):
    print(response.headers)
    inject_fault(fault)
    body = response.read()
    if response.status != 200:
        raise ConnectionError(body)
    if response.headers["Content-Encoding"]:
        body = gzip.decompress(body)
    return {"body": body.decode(), "header": response.headers["X-Echo"], "key": os.environ["API_KEY"]}
