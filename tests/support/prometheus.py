"""Asking a running Prometheus."""

import json
import urllib.parse

from tests.support.cluster import fetch


class Prometheus:
    def __init__(self, address):
        self.address = address

    def get(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        return json.loads(fetch(url))["data"]

    def query(self, expression):
        """Each series's labels and present value."""
        found = self.get("query", query=expression)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def is_scraping(self):
        try:
            return bool(self.query("up == 1"))
        except OSError:
            return False
