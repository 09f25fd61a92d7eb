"""Runs one check: `python -m hostline._selftest.child NAME URI TIMEOUT RESULT_FILE`."""

import faulthandler
import json
import sys
import traceback
from pathlib import Path
from typing import Any

from .checks import CHECKS
from .target import Skip, Target

OPEN = "device.open"


def _outcome(name: str, uri: str) -> dict[str, Any]:
    try:
        target = Target(uri or None)
        if name == OPEN:
            device = target.device
            opened = {"uri": device.uri, "name": device.name, "kind": device.kind}
            return {"status": "ok", "note": f"{device.uri}, {device.name}", "device": opened}
        figures = CHECKS[name].run(target)
    except Skip as reason:
        return {"status": "skipped", "note": str(reason)}
    except Exception as error:
        traceback.print_exc()
        return {"status": "failed", "note": f"{type(error).__name__}: {error}"}
    if figures and target.is_standin:
        return {"status": "ok", "note": "answers only: the stand-in driver gives no figures"}
    return {"status": "ok", "figures": figures or {}}


def main(name: str, uri: str, timeout: str, result_file: str) -> None:
    faulthandler.enable()
    # It needs no GIL, and shows where each thread is.
    faulthandler.dump_traceback_later(float(timeout), exit=True)
    Path(result_file).write_text(json.dumps(_outcome(name, uri)), encoding="ascii")


if __name__ == "__main__":
    main(*sys.argv[1:])
