"""Reading a trace as the Trace Event Format describes it."""

import itertools
import json


class Trace:
    """Checks what every trace must satisfy, and gives its spans and arrows."""

    def __init__(self, path):
        file = json.loads(path.read_text(encoding="utf-8"))
        self.about, events = file["otherData"], file["traceEvents"]
        assert (self.about["format"], self.about["version"]) == ("hostline-trace", 1)
        names = {it["tid"]: it["args"]["name"] for it in events if it["name"] == "thread_name"}
        self.spans = sorted((it for it in events if it["ph"] == "X"), key=lambda it: it["ts"])
        for span in self.spans:
            span["track"] = names[span["tid"]]
            assert span["ts"] >= 0
            assert span["dur"] > 0
        for tid in names:
            row = [span for span in self.spans if span["tid"] == tid]
            assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(row))
        tails, heads = ({it["id"]: it for it in events if it["ph"] == phase} for phase in "sf")
        assert tails.keys() == heads.keys()
        assert all(tails[key]["ts"] < heads[key]["ts"] for key in tails)
        self.arrows = [(self._around(tails[key]), self._around(heads[key])) for key in tails]

    def _around(self, event):
        row = (span for span in self.spans if span["tid"] == event["tid"])
        (span,) = (it for it in row if it["ts"] <= event["ts"] <= it["ts"] + it["dur"])
        return span["name"]

    def of(self, category):
        return [span for span in self.spans if span["cat"] == category]
