"""TLS from the three variables, under every way to start a job."""

import shutil
import subprocess

import pytest

import ringcomm
from bench import etcd
from tests.launch.processes import RINGCOMM, finish, lines, run, started, write_script


@pytest.fixture
def variables(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    words += " -subj /CN=ringcomm -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*words.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    return {"RINGCOMM_TLS_CERT": cert, "RINGCOMM_TLS_KEY": key, "RINGCOMM_TLS_CA": cert}


@pytest.fixture
def exported(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


def test_under_run(variables, tmp_path):
    source = """
        import ringcomm
        with ringcomm.sync.connect(config="tcp") as group:
            control = group._backend._member.client._connection._channel.sock
            print(group.all_reduce(1), type(control).__name__)
    """
    done = run("-n", 2, "--no-prefix", write_script(tmp_path, source), env=variables)
    assert lines(done) == ["2 SSLSocket"] * 2


def test_under_spawn(exported):
    def body(group):
        return group.all_reduce(1), group._backend.config.tls.files.cert

    assert ringcomm.spawn(body, 2, config="tcp") == [(2, exported["RINGCOMM_TLS_CERT"])] * 2


def test_for_torch(variables, tmp_path):
    pytest.importorskip("torch")
    source = """
        import torch, torch.distributed as dist, ringcomm.torch
        dist.init_process_group("ringcomm")
        dist.all_reduce(x := torch.ones(1))
        print(x.item())
        dist.destroy_process_group()
    """
    env = variables | {"RINGCOMM_BACKEND": "tcp"}  # the launcher's server takes nothing but TLS
    assert (
        lines(run("-n", 2, "--no-prefix", write_script(tmp_path, source), env=env)) == ["2.0"] * 2
    )


def test_status_shows_its_certificate_to_a_server_that_wants_one(variables):
    def status(env):
        with started(*RINGCOMM, "status", address, env=env) as process:
            return finish(process)

    with started(*RINGCOMM, "serve", "--port", 0, env=variables) as server:
        address = server.stdout.readline().decode().split()[-1]
        assert lines(status(variables)) == ["no jobs"]
        refused = status({"RINGCOMM_TLS_CA": variables["RINGCOMM_TLS_CA"]})
    assert refused.returncode
    assert "Traceback" not in refused.stderr


async def test_a_rank_whose_certificate_is_refused_says_so_at_once(variables):
    cert, key, ca = variables.values()
    with ringcomm.RendezvousServer(tls=ringcomm.config.TlsFiles(cert, key, ca).load()) as server:
        settings = ringcomm.BackendConfig(tls=ringcomm.config.TlsFiles(ca=ca).load(), timeout=20)
        with pytest.raises(ringcomm.AuthenticationError, match="TLS"):
            await ringcomm.connect(server.address, world_size=1, config=settings)


@pytest.mark.skipif(not shutil.which("etcd"), reason="needs etcd: apt-get install etcd-server")
def test_towards_etcd(variables, monkeypatch):
    cert, key, _ = variables.values()
    flags = f"--cert-file={cert}", f"--key-file={key}"
    with etcd.running(scheme="https", flags=flags) as members:
        state = f"etcds://{','.join(members)}/jobs"
        with pytest.raises(ringcomm.RendezvousError, match="CERTIFICATE_VERIFY"):
            ringcomm.RendezvousServer(state=state).__enter__()
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with (
            ringcomm.RendezvousServer(state=state) as server,
            ringcomm.sync.connect(server.address, world_size=1) as group,
        ):
            assert group.store.add("n") == 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"RINGCOMM_TLS_CERT": ""}, "key needs its certificate"),
        ({"RINGCOMM_TLS_CERT": "", "RINGCOMM_TLS_KEY": ""}, "needs a certificate"),
        ({"RINGCOMM_TLS_KEY": __file__}, "cannot load a PEM certificate and its key from"),
        ({"RINGCOMM_TLS_CA": "missing.pem"}, "from missing.pem"),
    ],
)
def test_files_that_do_not_fit(exported, monkeypatch, changes, words):
    for name, value in changes.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ringcomm.ConfigurationError, match=words):
        ringcomm.sync.connect()
