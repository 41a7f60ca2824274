"""A real Prometheus on the shipped config, and a check of the names in a query."""

import contextlib
import json
import re
import subprocess
import time

import httpx
import yaml

from gateway_client.contract.errors import ERRORS_BY_CODE
from tests.harness.installs import CHECKOUT
from tests.harness.waiting import free_port, wait_for

MONITORING = CHECKOUT / "deploy/monitoring"
RULES = [
    rule
    for group in yaml.safe_load((MONITORING / "rules.yml").read_text())["groups"]
    for rule in group["rules"]
]
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())

_GROUPING = re.compile(r"\b(?:by|without|on|ignoring) *\(([^)]*)\)")
# A name that is no function, no operator and no unit of a duration.
_SELECTOR = re.compile(r"\b(?!(?:and|or|unless)\b)([a-zA-Z_][\w:]*+)(?!\s*\()(?:\{([^}]*)\})?")
_MATCHER = re.compile(r'(\w+) *(=~|!~|!=|=) *"([^"]*)"')
_PLACEHOLDER = re.compile(r"\{\{ *(?:\$labels\.)?(\w+) *\}\}")


class Prometheus:
    def __init__(self, folder, target):
        config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
        config["global"] = dict.fromkeys(("scrape_interval", "evaluation_interval"), "500ms")
        config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
        [job] = config["scrape_configs"]
        job["static_configs"] = [{"targets": [target]}]
        (folder / "config.yml").write_text(yaml.safe_dump(config))
        self._folder, self._address, self._time = folder, f"127.0.0.1:{free_port()}", None

    def __enter__(self):
        options = ["--config.file=config.yml", "--storage.tsdb.path=data", "--log.level=warn"]
        self._http = httpx.Client(base_url=f"http://{self._address}/api/v1", verify=False)
        self._process = subprocess.Popen(
            ["prometheus", *options, f"--web.listen-address={self._address}"], cwd=self._folder
        )
        return self

    def __exit__(self, *_):
        self._http.close()
        self._process.kill()
        self._process.wait()

    def get(self, path, **params):
        answer = self._http.get(path, params=params)
        assert answer.is_success, f"{params}: {answer.text}"
        return answer.json()["data"]

    def is_up(self):
        assert self._process.poll() is None, "Prometheus has ended"
        with contextlib.suppress(httpx.TransportError):
            return self._http.get("/query", params={"query": "1"}).is_success

    def see(self, expression, seconds=60):
        """Wait until it has data now."""
        return wait_for(lambda: self.get("/query", query=expression)["result"], expression, seconds)

    def settle(self):
        """Wait for two more scrapes, as a rate needs. `query` then answers as of the second.

        On a busy machine a later one may time out, which leaves the present without data.
        """
        self._time = time.time()
        for _ in range(2):
            [found] = self.see(f"timestamp(up) > {self._time} and up == 1")
            self._time = found["value"][1]

    def query(self, expression):
        return self.get("/query", query=expression, time=self._time)["result"]

    def values(self, expression):
        return [float(each["value"][1]) for each in self.query(expression)]

    def unknown_names(self, expression):
        """The metrics, labels and labels' values in it that were never scraped.

        An answer with data does not show that there are none: `or`, `by` and `!=` hide them.
        """
        unknown, labels = [], set()
        for metric, matchers in _SELECTOR.findall(_GROUPING.sub("", expression)):
            series = self.get("/series", **{"match[]": metric})
            labels = labels.union(*series)
            unknown += [metric] * (not series)
            for label, operator, text in _MATCHER.findall(matchers):
                seen = {each[label] for each in series if label in each}
                # A status that is an HTTP status or an error's code may be any of them.
                if seen & ERRORS_BY_CODE.keys():
                    seen |= ERRORS_BY_CODE.keys()
                if metric == "exec_service_http_requests_total" and label == "status":
                    seen |= {str(error.status) for error in ERRORS_BY_CODE.values()}
                wanted = text.split("|") if "~" in operator else [text]
                unknown += [f"{label}={value}" for value in wanted if value not in seen]
        grouped = re.findall(r"\w+", " ".join(_GROUPING.findall(expression)))
        return unknown + [label for label in grouped if label not in labels]


def labels_in(template):
    """Of a legend or an annotation."""
    return set(_PLACEHOLDER.findall(template))
