"""One unchanged script, on every backend and store."""

import subprocess
import sys
import uuid

import pytest
from faults.kit import workers_end
from services.nobody import python_for_nobody
from services.study import Study

SCRIPT = """
import json, os, sys
from registry import Registry

def scale(x):
    with open("data/factor.csv") as file:
        return x * int(file.read())

reg = Registry(sys.argv[1], storage_options=json.loads(os.environ.pop("OPTIONS", "null")))
reg.map(scale, range(1000))
reg.submit(chunks=6, workers=2, resources={"memory": "1GB", "walltime": "10min"})
print(reg.reduce("sum(result)").item())
"""


def run_script(study, registry, python=sys.executable, **user):
    (study.folder / "data").mkdir(exist_ok=True)
    (study.folder / "data/factor.csv").write_text("3")
    (study.folder / "script.py").write_text(SCRIPT)
    done = subprocess.run([python, "script.py", registry], capture_output=True, text=True, timeout=120, **user)
    assert done.returncode == 0, done.stderr
    return int(done.stdout)


def test_only_the_config_file_changes(site, study, request):
    user = {}
    if site[0] == "htcondor":  # it runs nothing for root
        study = Study(request.getfixturevalue("open_folder"))
        user = python_for_nobody(study.folder / "site-packages")
    study.configure(*site)
    assert run_script(study, "runs/a b", **user) == 3 * sum(range(1000))


@pytest.mark.parametrize("site", ["local", "slurm"], indirect=True)
def test_a_registry_on_s3_gets_its_secret_through_the_environment_alone(site, study, s3, monkeypatch):
    import s3fs

    key, secret = s3.env["AWS_ACCESS_KEY_ID"], s3.env["AWS_SECRET_ACCESS_KEY"]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    monkeypatch.setenv("OPTIONS", f'{{"key": "{key}", "secret": "{secret}"}}')
    study.configure(*site)
    url = f"s3://testbed/{uuid.uuid4().hex}"
    assert run_script(study, url) == 3 * sum(range(1000))

    workers_end()  # one that leaves deletes its request for work
    store = s3fs.S3FileSystem(key=key, secret=secret, endpoint_url=s3.env["AWS_ENDPOINT_URL"], skip_instance_cache=True)
    files = store.cat(store.find(url))
    assert files
    assert [path for path, content in files.items() if secret.encode() in content] == []
