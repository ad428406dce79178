"""Machines and servers that are not this one, as far as they can be stood in for."""

import http.server
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from dataclasses import replace
from unittest import mock

import mlflow
import pytest
import torch
from digits import write_competition
from workbench import COMMAND, TINY, flags, read_until, runs, started

import digitlab
from digitlab.cli.commands import main
from digitlab.config.hardware import Hardware
from digitlab.config.options import Ensemble
from digitlab.config.recipes import CNN_RECIPES
from digitlab.data import mounts
from digitlab.data.raw_data import locate
from digitlab.engine.hardware import advice_on_card, resolve_hardware
from digitlab.engine.probe import choose_layout
from digitlab.runtime.session import open_session
from digitlab.scratch import clear_abandoned
from digitlab.tracking import ui


@pytest.mark.parametrize(
    ("capability", "device"), [((6, 0), "cpu"), ((7, 0), "cpu"), ((7, 5), "cuda"), ((8, 9), "cuda"), ((13, 0), "cuda")]
)
def test_a_card_that_torch_has_no_kernels_for_is_passed_over_with_advice(capability, device):
    card = {
        "is_available": lambda: True,
        "get_device_capability": lambda: capability,
        "get_device_name": lambda: "card",
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_86", "sm_100", "compute_120"],
    }
    with mock.patch.multiple(torch.cuda, **card):
        assert resolve_hardware("auto", "fp32", 1).device == device
        assert ("CUDA 12.6" in (advice_on_card() or "")) == (device == "cpu")


def test_apples_gpu_gets_no_channels_last_weights():
    assert choose_layout(torch.nn.Conv2d(3, 4, 3), mock.Mock(device=torch.device("mps"))) == torch.contiguous_format


@pytest.mark.parametrize("mounted", ["digits", "competitions/digits", "datasets/owner/digits"])
def test_kaggles_inputs_are_found_in_either_layout(mounted, tmp_path, monkeypatch):
    monkeypatch.setattr(mounts, "KAGGLE_INPUT", tmp_path)
    (tmp_path / mounted).mkdir(parents=True)
    assert locate(str(tmp_path / "digits")) == locate(str(tmp_path / "competitions/digits")) == tmp_path / mounted


class OldServer(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_known = "experiments" in self.path
        self.send_response(200 if is_known else 404)
        self.end_headers()
        experiment = {"experiment": {"experiment_id": "0", "lifecycle_stage": "active"}}
        self.wfile.write(json.dumps(experiment).encode() if is_known else b"<html>Not Found</html>")

    do_POST = do_GET  # noqa: N815

    def log_message(self, *arguments):
        pass


def test_a_server_that_cannot_hold_our_models_is_refused_before_training(workspace, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), OldServer) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        for uri, cause in (
            (f"http://127.0.0.1:{server.server_port}", "upgrade it to MLflow 3"),
            ("azureml://", "Azure"),
        ):
            elsewhere = mock.patch.dict(os.environ, MLFLOW_TRACKING_URI=uri)
            with elsewhere, pytest.raises(digitlab.DigitlabError, match=cause):
                digitlab.cnn(**TINY)
        server.shutdown()
    monkeypatch.setattr(mlflow, "get_registry_uri", lambda: "databricks-uc")
    with pytest.raises(digitlab.DigitlabError, match="Unity Catalog"):
        digitlab.cnn(**TINY)


def test_the_ui_takes_a_free_port_when_its_usual_one_is_held(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        monkeypatch.setattr(ui, "_USUAL_PORT", held := holder.getsockname()[1])
        assert ui.usual_or_free_port() != held
    assert ui.usual_or_free_port() == held


def test_the_debug_switch_lets_a_failure_through_with_its_traceback(workspace, monkeypatch):
    monkeypatch.setattr("digitlab.runtime.session.open_raw_data", mock.Mock(side_effect=OSError("no disk")))
    with pytest.raises(SystemExit):
        main(["explore"])
    monkeypatch.setenv("DIGITLAB_DEBUG", "1")
    with pytest.raises(OSError, match="no disk"):
        main(["explore"])


def test_mlflow_is_found_behind_a_shell_and_a_windows_venvs_redirector(tmp_path):
    (tmp_path / "launch.py").write_text(
        "import os, subprocess, sys\n"
        "from digitlab.workers.lifetime import find_launcher\n"
        "if os.environ.pop('IS_REDIRECTOR', None):\n"
        "    sys.exit(subprocess.call([sys.executable, *sys.argv]))\n"
        "print(find_launcher('launch.py cnn').pid)"
    )
    command = ["sh", "-c", f"IS_REDIRECTOR=1 {sys.executable} launch.py cnn; true"]
    assert int(subprocess.check_output(command, cwd=tmp_path)) == os.getpid()


@pytest.mark.parametrize("ending", ["SIGHUP", "SIGKILL", "closed pipe"])
@pytest.mark.faults
def test_no_temporary_folder_outlasts_a_job_that_is_cut_off(ending, workspace, monkeypatch):
    (scratch := workspace / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    command = [*COMMAND, "cnn", *flags(TINY | {"epochs": 10_000, "data": write_competition(workspace / "data")})]
    with started(command, env=os.environ | {"TMPDIR": str(scratch)}, stderr=subprocess.PIPE) as job:
        read_until(job, "epoch 1")
        clear_abandoned()
        assert list(scratch.glob("digitlab-*/artifacts"))
        if ending == "closed pipe":
            job.stdout.close()
            assert (job.wait(60), job.stderr.read().strip()) == (141, "")
        else:
            job.send_signal(signal.Signals[ending])
            job.communicate(timeout=60)
    if ending == "SIGKILL":
        main(["clean"])
    assert not list(scratch.glob("digitlab-*"))
    assert [run.info.status for run in runs("cnn")] == ["KILLED"]


def test_networks_get_every_card_after_the_baselines_and_small_ones_share_them(workspace, monkeypatch):
    monkeypatch.setattr("digitlab.workers.plan.cores", lambda: 8)
    monkeypatch.setattr("psutil.virtual_memory", lambda: mock.Mock(total=64 * 2**30))
    monkeypatch.setattr("digitlab.engine.hardware.card_memories", lambda: [16 * 2**30] * 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with open_session(Ensemble(data=str(write_competition(workspace / "data")))) as session:
        session.pools.network_hardware = Hardware("cuda", "fp16", 0)
        assert session.pools.workers_for(3, False, []).count == 3
        assert session.pools.workers_for(8, False, [CNN_RECIPES["worn"]]).count == 8
        workers = session.pools.workers_for(8, False, [replace(CNN_RECIPES["worn"], made_by="mine.py:make")])
        cards = [workers.pool.submit(lambda _: os.environ["CUDA_VISIBLE_DEVICES"]) for _ in range(workers.count)]
        assert sorted(card.result() for card in cards) == ["0", "1"]


@pytest.mark.parametrize(("asked", "ours", "own"), [(None, True, False), (True, True, True), (False, False, False)])
def test_a_card_replays_our_layers_but_a_users_network_only_if_asked(asked, ours, own, workspace, monkeypatch):
    monkeypatch.setattr("digitlab.engine.hardware._can_use_cuda", lambda: True)
    monkeypatch.setattr("digitlab.engine.hardware.card_memories", lambda: [16 * 2**30])
    data = str(write_competition(workspace / "data"))
    recipes = CNN_RECIPES["worn"], replace(CNN_RECIPES["worn"], made_by="mine.py:make")
    with open_session(Ensemble(data=data, precision="fp16", cuda_graph=asked)) as session:
        assert [session.pools.workers_for(1, True, [each]).hardware.cuda_graph for each in recipes] == [ours, own]
