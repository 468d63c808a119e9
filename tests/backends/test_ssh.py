import pytest
from registry_backends import SSH
from services.waiting import until

from registry import RegistryError

SLEEP = ["sleep", "200"]


@pytest.fixture
def options(sshd, tmp_path):
    """Hosts a and b are the server. Host off is the server too, but refuses that user."""
    config = (sshd.dir / "ssh_config").read_text().replace("Host testbed", "Host a b off")
    (tmp_path / "config").write_text(f"Host off\n    User nobody\n{config}")
    return ["-F", str(tmp_path / "config")]


def test_workers_are_spread_over_the_hosts_that_answer(options, name):
    backend = SSH(["a", "off", "b"], options=options)
    ids = backend.start(SLEEP, 3, name=name, resources={}) + backend.start(SLEEP, 1, name=name, resources={})
    try:
        assert [id_.split(":")[0] for id_ in ids] == ["a", "b", "a", "b"]
        assert {id_: worker.state for id_, worker in backend.poll(name).items()} == dict.fromkeys(ids, "running")
    finally:
        with pytest.raises(RegistryError, match=r"may still be running.*off"):
            backend.cancel(name)
    until(lambda: all(worker.state == "gone" for worker in backend.poll(name).values()))


def test_no_answer_from_any_host_is_an_error(options, name):
    backend = SSH(["off"], options=options)
    with pytest.raises(RegistryError, match=r"No host answered.*Permission denied"):
        backend.poll(name)
    with pytest.raises(RegistryError, match="No host answered"):
        backend.start(SLEEP, 1, name=name, resources={})


def test_a_start_whose_answer_is_lost_is_adopted(options, name, tmp_path, monkeypatch):
    wrapper = tmp_path / "ssh"
    wrapper.write_text(
        '#!/bin/bash\nrequest=$(cat); answer=$(printf %s "$request" | /usr/bin/ssh "$@")\n'
        """[[ $request == *'"verb": "start"'* ]] && exit 255; echo "$answer"\n"""
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    backend = SSH(["a"], options=options)
    ids = backend.start(SLEEP, 2, name=name, resources={})
    listed = list(backend.poll(name))
    backend.cancel(name)
    assert (len(ids), listed) == (2, ids)


def test_gpus_that_the_hosts_lack_are_an_error(options, name):
    with pytest.raises(ValueError, match="GPUs for"):
        SSH(["a"], options=options).start(SLEEP, 100, name=name, resources={"gpus": 1})


@pytest.mark.parametrize(("hosts", "error"), [("node1", TypeError), ([], ValueError), (["-v"], ValueError)])
def test_hosts_must_be_a_list_of_names(hosts, error):
    with pytest.raises(error, match="hosts must"):
        SSH(hosts)
