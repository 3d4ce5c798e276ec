import dataclasses

import pytest

import ringcomm
from ringcomm import (
    Backend,
    BackendConfig,
    ConfigurationError,
    NcclConfig,
    RcclConfig,
    TcpBackend,
    TcpConfig,
)


def test_backends():
    found = {str(each): (each.supports_gpu, each.supports_multi_node) for each in Backend}
    assert found == {
        "auto": (True, True),
        "tcp": (False, True),
        "cpu": (False, False),
        "nccl": (True, True),
        "rccl": (True, True),
    }
    assert Backend("TCP") is Backend.TCP
    with pytest.raises(ConfigurationError, match="gloo"):
        Backend("gloo")


def test_defaults_and_presets():
    config = BackendConfig()
    assert (config.backend, config.timeout, config.heartbeat_timeout) == (Backend.AUTO, 600, 30)
    assert (config.tcp_port, config.token, config.deterministic) == (29503, None, False)
    assert dataclasses.astuple(TcpConfig())[:6] == (29503, True, True, 65536, None, 1)
    assert BackendConfig.tcp().parameters == {"tcp_buffer_size": "65536"}
    for name in ("tcp", "cpu", "nccl", "rccl"):
        preset = getattr(BackendConfig, name)(timeout=5)
        preset.validate()
        assert (str(preset.backend), preset.timeout) == (name, 5)
    assert "secret" not in repr(BackendConfig(token="secret"))


def test_update_skips_none_and_suggests_the_nearest_name():
    config = BackendConfig.tcp(timeout=5)
    config.update(timeout=None, tcp_port=7, parameters={"tcp_streams": 4, "tcp_interface": None})
    assert config.timeout == 5
    assert TcpConfig.from_backend_config(config) == TcpConfig(base_port=7, streams=4)
    with pytest.raises(ConfigurationError, match="did you mean 'timeout'"):
        config.update(tcp_port=8, timout=1)
    assert config.tcp_port == 7


def test_variables_supply_defaults_only(monkeypatch):
    variables = {"BACKEND": "cpu", "TIMEOUT": "9", "DETERMINISTIC": "yes", "TCP_STREAMS": "2"}
    variables |= {"EARLY_LIMIT": "0", "SEGMENT_SIZE": "4096", "SINGLE_COPY": "0"}
    for name, text in variables.items():
        monkeypatch.setenv(f"RINGCOMM_{name}", text)
    config = BackendConfig()
    assert (config.backend, config.timeout, config.deterministic) == (Backend.CPU, 9, True)
    assert (config.early_limit, config.segment_size, config.single_copy) == (0, 4096, False)
    assert TcpConfig.from_backend_config(config).streams == 2
    config = BackendConfig.tcp(timeout=1, deterministic=False)
    assert (config.backend, config.timeout, config.deterministic) == (Backend.TCP, 1, False)
    monkeypatch.setenv("RINGCOMM_TIMEOUT", "soon")
    with pytest.raises(ConfigurationError, match="RINGCOMM_TIMEOUT='soon'"):
        BackendConfig()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("timeout", value) for value in (0, -1, float("nan"), "5", True)],
        ("heartbeat_timeout", 0),
        ("tcp_port", 65536),
        ("token", ""),
        ("deterministic", "no"),
        ("single_copy", "no"),
        ("early_limit", -1),
        ("segment_size", 0),
        ("segment_size", 1 << 30),
    ],
)
def test_nonsense_is_refused(name, value):
    with pytest.raises(ConfigurationError, match=name):
        BackendConfig(**{name: value}).validate()


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("tcp_streams", 0, "streams"),
        ("tcp_buffer_size", "big", "tcp_buffer_size"),
        ("tcp_nodelay", "maybe", "tcp_nodelay"),
        ("tcp_stream", 2, "did you mean 'tcp_streams'"),
        ("streams", 2, "did you mean 'tcp_streams'"),
    ],
)
def test_nonsense_in_parameters_is_refused(name, value, text):
    with pytest.raises(ConfigurationError, match=text):
        BackendConfig(parameters={name: value}).validate()


def test_a_backend_keeps_its_own_copy_of_the_settings():
    tcp = TcpConfig(9, False, False, 10, 20_000, 3)
    assert TcpConfig.from_backend_config(TcpBackend(tcp).config) == tcp
    backend = TcpBackend(config := BackendConfig.tcp())
    config.timeout, config.parameters["tcp_streams"] = 1, "2"
    assert backend.config == BackendConfig.tcp()


@pytest.mark.parametrize("kind", [NcclConfig, RcclConfig])
@pytest.mark.parametrize("level", [None, "WARN"])
def test_a_library_s_settings_survive_as_parameters(kind, level):
    settings = kind(enable_gdr=False, debug_level=level, max_ctas=8)
    assert kind.from_backend_config(TcpBackend(settings).config) == settings


def test_spawn_and_invite_take_the_short_forms_too():
    assert ringcomm.spawn(lambda group: group.backend, 1, config="tcp") == [Backend.TCP]
    with ringcomm.invite(1, config=TcpConfig(streams=2)) as invitation:
        assert invitation.config.parameters["tcp_streams"] == "2"
    with pytest.raises(TypeError, match="expected a BackendConfig, not dict"):
        ringcomm.spawn(print, 1, config={"timeout": 1})


def test_spawn_and_the_server_refuse_nonsense_too():
    with pytest.raises(ConfigurationError, match="timeout must be a positive number, not '3'"):
        ringcomm.spawn(print, 1, timeout="3")
    for token in (5, ""):
        with pytest.raises(ConfigurationError, match="token must be a string"):
            ringcomm.RendezvousServer(token=token)


def test_a_setting_of_tcp_given_as_a_field_is_shown_its_place():
    with pytest.raises(ConfigurationError, match=r"TcpConfig\(streams=.*'tcp_streams'"):
        BackendConfig(streams=4)
