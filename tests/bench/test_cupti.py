"""Hardware counters, from a mock of CUPTI that is built against NVIDIA's headers."""

import ctypes.util
import json
import os
import sys
from pathlib import Path

import pytest

import cuda_driver as cu
from hostline import bench

pytestmark = pytest.mark.standin


def program(hide_packages=False):
    def kernel(state):
        stream = cu.Stream(handle=state.get_stream().addressof())

        def marked(launch, timer):
            timer.start()
            cu.spin(stream, 1000)
            timer.stop()

        state.collect_cupti_metrics()
        if state.get_int64("Timer"):
            state.exec(marked, timer=True)
        else:
            state.exec(lambda _: cu.spin(stream, 1000), batched=False)

    if hide_packages:
        sys.path[:] = [entry for entry in sys.path if not entry.endswith("-packages")]
    bench.register(kernel).add_int64_axis("Timer", [0, 1]).set_timeout(0)
    bench.run_all_benchmarks(["-d", "0", "--json", "stdout", "--md", "stderr"])


@pytest.fixture(scope="module")
def headers():
    folders = [Path(entry, "nvidia/cu13/include") for entry in sys.path]
    headers = [folder for folder in folders if (folder / "cupti_range_profiler.h").exists()]
    if not headers:
        pytest.skip("needs CUPTI's headers, from nvidia-cuda-cupti")
    return headers[0]


@pytest.fixture(scope="module")
def cupti(mock_library, headers):
    major = int(os.environ.get("STANDIN_DRIVER_VERSION", "13000")) // 1000
    return mock_library("mock_cupti.cpp", f"libcupti.so.{major}", f"-I{headers}")


def summaries_of(result):
    states = json.loads(result.stdout)["benchmarks"][0]["states"]
    assert len(states) == 2
    return [{s["tag"]: (s["name"], s["data"][0]["value"]) for s in x["summaries"]} for x in states]


def test_five_metrics_are_collected_over_as_many_passes_as_they_need(run_script, cupti):
    metrics = {
        "HBWPeak": "dram__throughput.avg.pct_of_peak_sustained_elapsed",
        "LoadEff": "smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.pct",
        "StoreEff": "smsp__sass_average_data_bytes_per_sector_mem_global_op_st.pct",
        "L1HitRate": "l1tex__t_sector_hit_rate.pct",
        "L2HitRate": "lts__t_sector_hit_rate.pct",
    }
    for summaries in summaries_of(run_script(program, env=cupti)):
        assert summaries["nv/cupti/sample_size"] == ("Samples", "3")
        for column, metric in metrics.items():
            assert summaries[f"nv/cupti/{metric}"] == (column, str(len(metric) / 100))


def test_pypis_cupti_for_cuda_12_is_found(run_script, mock_library, headers, tmp_path):
    built = mock_library("mock_cupti.cpp", "libcupti.so.12", f"-I{headers}")
    (tmp_path / "nvidia/cuda_cupti").mkdir(parents=True)
    (tmp_path / "nvidia/cuda_cupti/lib").symlink_to(built["LD_LIBRARY_PATH"].split(":")[0])
    env = {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    for summaries in summaries_of(run_script(program, True, env=env)):
        assert summaries["nv/cupti/sample_size"] == ("Samples", "3")


@pytest.mark.parametrize(
    ("lacking", "advice"),
    [("permission", "NVreg_RestrictProfilingToAdminUsers=0"), ("library", "hostline[cupti]")],
)
def test_without_cupti_the_timings_are_kept(run_script, request, lacking, advice):
    if lacking == "permission":
        result = run_script(
            program, env=request.getfixturevalue("cupti") | {"MOCK_CUPTI_DENY": "1"}
        )
    elif ctypes.util.find_library("cupti"):
        pytest.skip("CUPTI is installed for the whole system")
    else:
        result = run_script(program, True)
    assert "Warn: No CUPTI metrics" in result.stderr
    assert advice in result.stderr
    for summaries in summaries_of(result):
        assert "nv/cold/time/gpu/mean" in summaries
        assert not any("cupti" in tag for tag in summaries)
